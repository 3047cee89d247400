"""Every backend against the definition in float64: output, log-sum-exp and gradients."""

import importlib.util
import mmap
import random
import sys
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F

import attnzoo
from attnzoo.backends.flex_layout import Layout
from attnzoo.dispatch import BACKENDS, registry
from attnzoo.ops import full_attention, sliding_attention, window_attention
from attnzoo.ops.attention import _pairs
from attnzoo.ops.box import Box, Span

GPU = torch.cuda.is_available()
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
OURS = ("triton", "cpu", "portable")
PEERS = ("natten", "xformers", "flex")
# Triton's interpreter is slow, and FlexAttention compiles for every shape.
DRAWS = {"triton": 24 if GPU else 6, "cpu": 40, "portable": 24, "natten": 6, "xformers": 9}
DRAWS["flex"] = 3 if GPU else 6
WIDE_DRAWS = {"cpu": 72, "portable": 36, "natten": 8, "xformers": 12, "flex": 6}
WIDE_DRAWS["triton"] = 54 if GPU else 14

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")


def dtypes(backend):
    if backend in ("cpu", "portable"):
        return list(TOLERANCE)
    return [torch.float32, torch.float16] + [torch.bfloat16] * (GPU or backend != "triton")


def place(backend, device):
    """The device on which to test this backend."""
    device = torch.device("cpu") if backend == "cpu" else device
    if backend == "natten" and attnzoo.backend_status(device)[backend]:
        device = torch.device("cpu")
    status = attnzoo.backend_status(device)[backend]
    if status and backend in (*PEERS, "triton"):
        pytest.skip(status)
    return device


def attend(box, q, k, v, bias=None, window_bias=None, **options):
    window, _, shift, dilation, halo, zero_pad, *_ = zip(*box, strict=True)
    if box.sliding:
        return sliding_attention(q, k, v, window, dilation, bias, **options)
    options |= {"halo": halo, "zero_pad": zero_pad[0], "dilation": dilation}
    return window_attention(q, k, v, window, shift, bias, window_bias=window_bias, **options)


def assert_agrees(backend, call, inputs, gradients=True):
    dtype = inputs[0].dtype

    def results(name, leaves):
        with (
            attnzoo.use_backend(name),
            attnzoo.record_backends() as used,
            torch.set_grad_enabled(gradients),
        ):
            outputs = call(*(x.requires_grad_() for x in leaves))
        assert used == {name}
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        if not gradients:
            return outputs
        seeded = torch.Generator().manual_seed(1)
        douts = [torch.randn(y.shape, generator=seeded).to(dtype).to(y) for y in outputs]
        return *outputs, *torch.autograd.grad(outputs, leaves, douts)

    found = results(backend, [x.detach() for x in inputs])
    wanted = results("reference", [x.detach().double() for x in inputs])
    assert found[0].dtype == dtype
    for index, (a, b) in enumerate(zip(found, wanted, strict=True)):
        assert a.shape == b.shape
        assert (a - b).norm() <= TOLERANCE[dtype] * b.norm().clamp(min=1), f"result {index}"


def assert_box_agrees(backend, device, box, shape, dtype, biased=True, scale=None, width=None):
    """With all that the backend offers: the peers lack a bias, a log-sum-exp or a backward pass."""
    device = place(backend, device)
    gradients = backend not in ("natten", "flex") or device.type == "cuda"
    lse = backend != "xformers" and not (backend == "natten" and gradients)
    inputs = box_inputs(box, shape, biased and backend != "natten", scale == "learned", width)
    wide = torch.promote_types(dtype, torch.float32)
    tensors = [x.to(device, dtype).to(dtype if x.ndim == 5 else wide) for x in inputs.values()]

    def call(*leaves):
        given = {"scale": scale} | dict(zip(inputs, leaves, strict=True))
        return attend(box, **given, return_lse=lse)

    assert_agrees(backend, call, tensors, gradients)


def box_inputs(box, shape, biased, learned, width):
    """By name. A `paired` box gets a `window_bias`, beside the bias by offset."""
    (batch, height, across, heads, size), (y, x) = shape, box
    keys = (batch, y.key_length(height), x.key_length(across), heads)
    sizes = {"q": shape, "k": (*keys, size), "v": (*keys, width or size)}
    if biased:
        sizes["bias"] = (heads, *(span._replace(paired=False).bias_side for span in box))
    if y.paired:
        sizes["window_bias"] = (heads, y.queries * x.queries, y.keys * x.keys)
    inputs = {name: torch.randn(each) for name, each in sizes.items()}
    return inputs | ({"scale": (0.5 + torch.rand(heads)) * size**-0.5} if learned else {})


def draw(backend, seed):
    """A box, the shape of its inputs, whether it has a bias, and its scale."""
    rng = random.Random(f"{backend} {seed}")
    slow = backend == "triton" and not GPU
    if seed % 3 < 2:
        box = Box.around(rng.choice([1, 3, 5, 7, 9, 15]), rng.choice([1, 1, 2, 3, 4]))
        box = Box.around(box.rows.window, min(box.rows.dilation, 2)) if slow else box
    else:
        window = rng.choice([1, 2, 4, 7, 8, 12, 16])
        box = Box.fixed(window, rng.randrange(window))
    sides = [rng.randint(1, 14 if slow else 27) for _ in range(2)]
    if backend == "natten":  # within what it accepts
        window = rng.choice([3, 5, 7])
        box = Box.around(window, box.rows.dilation) if box.sliding else Box.fixed(window)
        sides = [window * box.rows.dilation + (n % 6 if box.sliding else window) for n in sides]
    batch, heads = rng.choice([(1, 1), (1, 2), (2, 1)] + [(2, 3)] * (not slow))
    size = rng.choice([1, 7, 10, 16, 30, 32, 45, 64])
    return box, (batch, *sides, heads, size), rng.random() < 0.7, rng.choice([None, None, 0.11])


@pytest.mark.parametrize(
    ("backend", "seed"), [(name, seed) for name, count in DRAWS.items() for seed in range(count)]
)
def test_random_calls(backend, seed, device, sanitized):
    box, shape, biased, scale = draw(backend, seed)
    choices = dtypes(backend)
    dtype = choices[(seed % 3 + seed // 3) % len(choices)]  # each kind of box meets each type
    assert_box_agrees(backend, device, box, shape, dtype, biased, scale)


def draw_wide(backend, seed):
    """As `draw`, with every argument that the backend takes, and then the width of v."""
    rng = random.Random(f"wide {backend} {seed}")
    slow, sliding = backend == "triton" and not GPU, seed % 3 == 0
    one_map, bare = backend in ("natten", "flex") or seed % 2, backend == "natten"
    zero_pad, paired = (not (sliding or bare) and rng.random() < 0.4 for _ in range(2))
    spans, sides, halos = [], [], [0, 0, 1, 2] + [5] * (not slow)
    for _ in range(2):
        strides = (
            (1, 1) if one_map else rng.choice([(1, 1), (2, 1), (1, 2), (1, 2), (3, 1), (1, 4)])
        )
        cell, dilation = max(strides), rng.choice([1, 1, 2, 3][: 3 if slow else 4])
        cells = rng.choice([3, 5] if bare else [1, 3, 5, 9] if sliding else [1, 2, 3, 4, 6, 8, 12])
        dilation, count = dilation if cell == 1 else 1, rng.randint(1, (14 if slow else 44) // cell)
        fixed = not (sliding or bare)
        shift, halo = (rng.randrange(cells), rng.choice(halos)) if fixed else (0, 0)
        padding = zero_pad and backend != "flex"
        sizes = (cells * cell, sliding, shift * cell, dilation, halo * cell)
        spans.append(Span(*sizes, padding, *strides, paired))
        sides.append(cells * dilation * rng.randint(1, 2) if bare else count * strides[1])
    batch, heads = rng.choice([(1, 2), (2, 1)] + [(2, 3)] * (not slow))
    size, width = rng.choice([1, 7, 16, 30]), rng.choice([None, 3, 16, 20, 45])
    scale = rng.choice([None, 0.11, "learned"])
    return Box(*spans), (batch, *sides, heads, size), rng.random() < 0.7, scale, width


@pytest.mark.parametrize(
    ("backend", "seed"), [(name, seed) for name, n in WIDE_DRAWS.items() for seed in range(n)]
)
def test_random_calls_with_every_argument(backend, seed, device, sanitized):
    box, shape, *rest = draw_wide(backend, seed)
    choices = dtypes(backend)
    assert_box_agrees(backend, device, box, shape, choices[seed // 6 % len(choices)], *rest)


@pytest.mark.parametrize("seed", range(30))
def test_the_definition_is_what_the_docs_say(seed):
    """One query at a time, in the finer map's pixels, and with none of `Span`'s own arithmetic."""
    box, shape, _, _, width = draw_wide("reference", seed)
    given = {name: x.double() for name, x in box_inputs(box, shape, True, True, width).items()}
    q, k, v = (given[name] for name in "qkv")
    with attnzoo.use_backend("reference"):
        found = attend(box, **given)

    def seen(span, token, length):
        """Each key's token, offset and place, then the query's place and the places in a window."""
        window, _, shift, dilation, halo, zero_pad, ours, theirs, _ = span
        cell, grid, pixel = max(ours, theirs), token % dilation, token // dilation * ours
        start = pixel - (pixel - shift) % window
        if span.sliding:
            end = len(range(grid, length, dilation)) * theirs
            start = max(min((pixel // cell - window // cell // 2) * cell, end - window), 0)
        run = range(start - halo, start + window + halo, theirs)
        centre = (window + halo) // cell - 1
        keys = [(p // theirs * dilation + grid, pixel // cell - p // cell + centre) for p in run]
        kept = [(*key, i) for i, key in enumerate(keys) if zero_pad or 0 <= key[0] < length]
        return torch.tensor(kept).T, (pixel - start) // ours, (window // ours, len(run))

    for y, x in [(0, 0), (-1, -1), *torch.randint(99, (4, 2)).tolist()]:
        y, x = y % q.shape[1], x % q.shape[2]
        (ky, dy, py), row, (_, tall) = seen(box.rows, y, k.shape[1])
        (kx, dx, px), column, (across, wide) = seen(box.columns, x, k.shape[2])
        keys, values = (
            F.pad(t, (0, 0, 0, 0, *[99] * 4))[:, ky + 99][:, :, kx + 99] for t in (k, v)
        )
        logits = torch.einsum("bhd,bijhd,h->bhij", q[:, y, x], keys, given["scale"])
        logits += given["bias"][:, dy][:, :, dx]
        if "window_bias" in given:
            pairs = given["window_bias"][:, row * across + column].view(-1, tall, wide)
            logits += pairs[:, py][:, :, px]
        weights = logits.flatten(2).softmax(2).view_as(logits)
        torch.testing.assert_close(found[:, y, x], torch.einsum("bhij,bijhd->bhd", weights, values))


@pytest.mark.parametrize("size", [30, 10, 45])
@pytest.mark.parametrize("backend", OURS + PEERS)
def test_heads_of_unaligned_sizes(backend, size, device):
    assert_box_agrees(backend, device, Box.around(5), (1, 7, 8, 2, size), torch.float32)


@pytest.mark.parametrize("dilation", [1, 4])
@pytest.mark.parametrize("sides", [(1, 1), (7, 9), (5, 40)], ids=str)
@pytest.mark.parametrize("backend", OURS)
def test_a_window_larger_than_the_map(backend, sides, dilation, device):
    assert_box_agrees(backend, device, Box.around(15, dilation), (1, *sides, 1, 8), torch.float32)


@pytest.mark.parametrize("width", [30, 7, 45])
@pytest.mark.parametrize("backend", ["cpu", "portable", *PEERS])
def test_attention_to_another_map(backend, width, device):
    device = place(backend, device)
    sizes = (9, 7, 2, 30), (4, 4, 2, 30), (4, 4, 2, width)
    inputs = [torch.randn(2, *size).to(device) for size in sizes]
    gradients = device.type == "cuda" or backend in OURS
    assert_agrees(backend, full_attention, inputs, gradients)


@pytest.mark.parametrize("backend", OURS)
def test_each_input_keeps_its_own_strides(backend, device):
    device = place(backend, device)
    q = torch.randn(1, 6, 9, 3, 2, 10, device=device)[:, :, :, 1]
    k = torch.randn(10, 2, 9, 6, 1, device=device).permute(4, 3, 2, 1, 0)
    v = torch.randn(1, 1, 9, 2, 10, device=device).expand(1, 6, 9, 2, 10)
    assert_agrees(backend, lambda *x: sliding_attention(*x, 5), [q, k, v])


@pytest.mark.parametrize("backend", OURS)
def test_an_empty_batch(backend, device):
    device = place(backend, device)
    q = torch.zeros(0, 6, 9, 2, 10, device=device, requires_grad=True)
    bias = torch.ones(2, 9, 9, device=device, requires_grad=True)
    with attnzoo.use_backend(backend):
        out, lse = sliding_attention(q, q, q, 5, bias=bias, return_lse=True)
    out.sum().backward()
    assert out.shape == q.grad.shape == q.shape and lse.shape == q.shape[:4]
    assert not bias.grad.any()


@pytest.mark.parametrize("backend", OURS)
def test_huge_logits_do_not_leak_through_a_mask(backend, device):
    device = place(backend, device)
    q, k, v = torch.randn(3, 1, 9, 10, 1, 16, device=device)
    with attnzoo.use_backend(backend):
        found = window_attention(30 * q, 30 * k, v, 4, 2)
    with attnzoo.use_backend("reference"):
        torch.testing.assert_close(
            found, window_attention(30 * q, 30 * k, v, 4, 2), atol=2e-3, rtol=0
        )


@pytest.mark.parametrize("backend", OURS + PEERS)
def test_training_after_inference_mode(backend, device):
    device = place(backend, device)
    if backend in ("natten", "flex") and device.type == "cpu":
        pytest.skip("no backward pass on a CPU")
    q = torch.randn(1, 11, 6, 1, 16, device=device)
    with attnzoo.use_backend(backend), torch.inference_mode():
        sliding_attention(q, q, q, 3)
    assert_agrees(backend, lambda x: sliding_attention(x, x, x, 3), [q])


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is mapped but not reserved")
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("backend", ["cpu", "portable"] + ["triton"] * (not GPU))
def test_offsets_beyond_2_to_the_31(backend, axis):
    """The last image, or row, starts 2³¹ elements in. The pages between are never touched."""
    place(backend, torch.device("cpu"))
    shape, strides = (3, 3, 5, 1, 16), [240, 80, 16, 16, 1]
    strides[axis] = 2**30 + 1024
    no_reserve = 0x4000
    memory = mmap.mmap(-1, 4 * (2**31 + 4096), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    x = torch.frombuffer(memory, dtype=torch.float32).as_strided(shape, strides)
    x.copy_(torch.randn(shape))
    assert_agrees(backend, lambda x: sliding_attention(x, x, x, 3), [x])


@pytest.mark.skipif(
    not GPU or torch.cuda.mem_get_info()[0] < 45e9, reason="needs a GPU with 45 GB free"
)
def test_more_than_2_to_the_31_elements(device):
    x = torch.randn(1, 4104, 4096, 4, 32, device=device, dtype=torch.float16, requires_grad=True)
    assert x.numel() > 2**31

    def last_corner(x):
        out = sliding_attention(x, x, x, 5, scale=0.05)[:, -8:, -8:]
        return out, torch.autograd.grad(out.float().square().sum(), x)[0][:, -8:, -8:]

    found = last_corner(x)
    with attnzoo.use_backend("reference"):
        wanted = last_corner(x[:, -16:, -16:].detach().double().requires_grad_())
    assert max(map(attnzoo.symmetry.relative_error, found, wanted)) < TOLERANCE[torch.float16]


@pytest.mark.parametrize("seed", range(24))
def test_flex_lists_exactly_the_blocks_that_attend(seed):
    """Only a compiled kernel reads the lists, so they are checked against the mask here."""
    box, (_, height, width, *_), *_ = (draw if seed % 2 else draw_wide)("flex", seed // 2)
    layout = Layout.of(box, height, width, (4, 8))
    mask = layout.block_mask(torch.device("cpu"))
    token = torch.arange(mask.seq_lengths[0])
    seen = mask.mask_mod(None, None, token[:, None], token)

    pixel = torch.arange(1, height * width + 1).view(1, height, width, 1, 1)
    real = layout.order(pixel).flatten() > 0
    place_of = layout.restore(token.view(1, 1, -1, 1)).flatten()
    rows, columns = (
        _pairs(span, n, "cpu")[0] for span, n in zip(box, (height, width), strict=True)
    )
    assert torch.equal(seen[place_of][:, place_of], torch.kron(rows, columns))
    assert not seen[real][:, ~real].any()

    def listed(prefix):
        counts, indices = (getattr(mask, f"{prefix}_{x}")[0, 0] for x in ("num_blocks", "indices"))
        used = torch.arange(indices.shape[1]) < counts[:, None]
        return (F.one_hot(indices.long(), len(counts)) * used[..., None]).sum(1)

    masked, whole = listed("kv"), listed("full_kv")
    assert torch.equal(listed("q"), masked.T) and torch.equal(listed("full_q"), whole.T)
    assert (masked + whole).max() == 1
    visited = torch.kron(masked, torch.ones(32, 32)).bool() & seen
    visited |= torch.kron(whole, torch.ones(32, 32)).bool()
    assert torch.equal(visited[real], seen[real])
    assert mask.kv_indices.shape[3] <= (9 * 5 if box.plain else 11 * 7)  # however large the map


@pytest.mark.parametrize(
    ("backend", "box", "sides", "change", "reason"),
    [
        ("natten", Box.around(3), (6, 6), "bias", "no relative bias"),
        ("natten", Box.around(3), (1, 6), None, "at least 2 keys"),
        ("natten", Box.around(5, 2), (7, 12), None, "sub-grids differ"),
        ("natten", Box.fixed(4, 2), (8, 8), None, "can't be shifted"),
        ("natten", Box.around(3), (6, 6), "gradient", "no backward pass"),
        ("natten", Box.fixed(3, halo=1), (6, 6), None, "push a halo inside"),
        ("natten", Box.fixed(4), (8, 8), "coarser", "maps of one size"),
        ("flex", Box.fixed(4), (8, 8), "coarser", "maps of one size"),
        ("flex", Box.fixed(4, zero_pad=True), (8, 8), None, "no zero keys"),
        ("flex", Box.around(3), (6, 6), "gradient", "no backward pass"),
        ("flex", Box.around(3), (6, 6), "double", "no kernel for torch.float64"),
        ("flex", Box.around(3), (200, 200), None, "stores every logit"),
    ],
)
def test_a_refusal_says_why(backend, box, sides, change, reason):
    place(backend, torch.device("cpu"))
    q = torch.zeros(1, *sides, 1, 8, requires_grad=change == "gradient")
    q = q.double() if change == "double" else q
    bias = torch.zeros(1, 5, 5) if change == "bias" else None
    with attnzoo.use_backend(backend), pytest.raises(RuntimeError, match=f"{backend}.*{reason}"):
        attend(box, q, *[q[:, ::2, ::2] if change == "coarser" else q] * 2, bias)


def test_natten_without_its_compiled_part_is_not_offered_for_a_gpu(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("natten"), "HAS_LIBNATTEN", False)
    assert "compiled part" in registry.why_unavailable("natten", torch.device("cuda"))


@pytest.fixture
def xformers_stand_in(monkeypatch):
    """Our xformers backend over an empty package, since the real one can't attend on a CPU."""
    package = ModuleType("xformers")
    package.__version__, package.ops = "0.0.36", ModuleType("xformers.ops")
    monkeypatch.setitem(sys.modules, "xformers", package)
    monkeypatch.setitem(sys.modules, "xformers.ops", package.ops)
    spec = importlib.util.find_spec("attnzoo.backends.xformers")
    backend = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(BACKENDS, "xformers", registry.Backend("xformers"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    spec.loader.exec_module(backend)
    imports = registry._import_error
    monkeypatch.setattr(
        registry, "_import_error", lambda x: None if x == "xformers" else imports(x)
    )
    return backend


def test_xformers_without_mslk_is_not_offered(xformers_stand_in):
    assert "mslk" in xformers_stand_in.why_unavailable(torch.device("cuda"))
    assert "only for a GPU" in xformers_stand_in.why_unavailable(torch.device("cpu"))


def test_xformers_is_not_offered_on_a_gpu_that_is_too_new(xformers_stand_in, monkeypatch):
    xformers_stand_in.xformers.ops.memory_efficient_attention = None
    assert registry.why_unavailable("xformers", torch.device("cuda")) is None
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (12, 0))
    assert "9.0 or less" in registry.why_unavailable("xformers", torch.device("cuda"))


@pytest.mark.parametrize("seed", range(18))
def test_the_tiles_that_xformers_is_given(seed, xformers_stand_in, monkeypatch):
    def memory_efficient_attention(q, k, v, bias, scale):
        assert bias.shape == (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
        assert all(stride % 8 == 0 for x in (q, k, v, bias) for stride in x.stride()[:-1])
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, bias, scale=scale).transpose(1, 2)

    xformers_stand_in.xformers.ops.memory_efficient_attention = memory_efficient_attention
    monkeypatch.setattr(BACKENDS["xformers"], "why_unavailable", lambda device: None)
    monkeypatch.setattr(xformers_stand_in, "MAX_BATCH", 5)
    box, shape, *rest = (draw if seed < 6 else draw_wide)("xformers", seed)
    assert_box_agrees("xformers", torch.device("cpu"), box, shape, torch.float32, *rest)


def test_the_default_is_our_own_kernel(device):
    q = torch.zeros(1, 4, 4, 1, 8, device=device)
    with attnzoo.record_backends() as used:
        sliding_attention(q, q, q, 3)
    assert used == {"triton" if GPU else "cpu"}
    with pytest.raises(ValueError, match="did you mean 'natten'"):
        attnzoo.use_backend("naten")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(1, 4, 4, 8)}, r"\(B, H, W, heads, head_dim\)"),
        ({"q": torch.zeros(1, 4, 5, 1, 8)}, "a whole factor along each axis, but are 4×5 and 4×4"),
        ({"v": torch.zeros(1, 4, 4, 1, 8).double()}, "one float type"),
        ({"bias": torch.zeros(1, 3, 3)}, r"bias must be \(1, 5, 5\)"),
        ({"bias": torch.zeros(1, 5, 5) > 0}, "not torch.bool: it is no mask"),
        ({"window_size": 4}, "odd size"),
        ({"window_size": (3, 4)}, "odd size, not 4"),
        ({"window_size": (3, 3, 3)}, r"one number or \(rows, columns\)"),
        ({"window_size": 3.0}, "window must be a whole number"),
        ({"window_size": 999}, "at most 16,384 pixels"),
        ({"q": torch.zeros(2, 4, 4, 1, 8)}, "one B and heads"),
        ({"v": torch.zeros(1, 2, 2, 1, 8)}, "one map in k and v"),
        ({"q": torch.zeros(1, 8, 8, 1, 8)}, "the window must be a multiple of that, not 3"),
        ({"q": torch.zeros(1, 8, 8, 1, 8), "window_size": 4}, "2 on the coarser map"),
        ({"q": torch.zeros(1, 8, 8, 1, 8), "dilation": 2}, "maps of one size"),
        ({"scale": torch.ones(3)}, r"scale must be \(1,\)"),
        ({"halo": -1}, "halo must be a whole number from 0 on"),
        ({"shift": (0, 3)}, "shift must be from 0 to 2"),
        ({"halo": 1, "bias": torch.zeros(1, 5, 5)}, r"bias must be \(1, 7, 7\)"),
        ({"halo": 1, "window_bias": torch.zeros(1, 9, 9)}, r"window_bias must be \(1, 9, 25\)"),
    ],
)
def test_a_bad_call_is_named(change, message):
    arguments = dict.fromkeys("qkv", torch.zeros(1, 4, 4, 1, 8)) | {"window_size": 3}
    fixed = change.keys() & {"halo", "shift"}
    with pytest.raises(ValueError, match=message):
        (window_attention if fixed else sliding_attention)(**arguments | change)
