"""Indexed, top-k and linear attention: against outside code, and each backend against those."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import attnzoo
from attnzoo import ops, use_backend
from attnzoo.counting import macs
from attnzoo.dispatch import BACKENDS, Kernel
from attnzoo.dispatch.registry import OPERATORS
from attnzoo.dispatch.trial import Trial
from attnzoo.dispatch.variants import variant_of
from attnzoo.ops import topk
from attnzoo.ops.box import Box

TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
OPERATIONS = ["indexed", "topk", "linear"]
FAST = ["portable", "cpu", "triton"]


@pytest.fixture
def on(backend, device, monkeypatch):
    """Forces the backend, unchecked since these tests are the check, and gives its device."""
    place = device if backend == "triton" else torch.device("cpu")
    if reason := attnzoo.backend_status(place)[backend]:
        pytest.skip(reason)
    monkeypatch.setattr(BACKENDS[backend], "checks", None)
    with use_backend(backend):
        yield place


def results(function, *inputs):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    out = function(*inputs)
    dout = torch.arange(out.numel()).cos().view(out.shape).half().to(out)
    return out.detach(), *torch.autograd.grad(out, [x for x in inputs if x.requires_grad], dout)


def assert_agrees(function, inputs, device, dtype=torch.float32, oracle=None):
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
    moved = [x.to(device) for x in inputs]
    found = results(function, *moved)
    with use_backend("reference"):
        wanted = results(
            oracle or function, *(x.double() if x.is_floating_point() else x for x in inputs)
        )
    assert found[0].dtype == dtype
    for number, (a, b) in enumerate(zip(found, wanted, strict=True)):
        assert a.shape == b.shape
        assert (a.cpu() - b).norm() <= TOLERANCE[dtype] * b.norm().clamp(min=1), number
    with torch.no_grad():
        torch.testing.assert_close(function(*moved), found[0])


def strided(rng, *shape):
    """Dense, a slice of a wider tensor, or with its axes in any order."""
    order = rng.sample(range(len(shape)), len(shape))
    shuffled = torch.randn([shape[i] for i in order]).permute(*map(order.index, range(len(shape))))
    sliced = torch.randn(*shape[:3], 3, *shape[3:])[:, :, :, 1]
    return rng.choice([shuffled, shuffled.contiguous(), sliced])


def drawn(operation, seed, side):
    """A function of tensors, with its other arguments drawn, and those tensors."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch, heads = rng.randint(1, 2), rng.randint(1, 3 if side > 8 else 2)
    size, value_size = (rng.choice([1, 5, 16, 30, 33]) for _ in range(2))
    own, other = ([rng.randint(1, side) for _ in range(2)] for _ in range(2))
    other = own if operation == "topk" else other
    q = strided(rng, batch, *own, heads, size)
    qkv = [q, *(strided(rng, batch, *other, heads, n) for n in (size, value_size))]
    if operation == "linear":
        return ops.linear_attention, qkv
    scale, count = rng.choice([None, 0.4, -0.3]), rng.choice([1, 3, 16, 21, 70][: side // 2 + 1])
    if operation == "topk":
        window = [rng.choice([1, 3, 5, 7, 11, 15]) for _ in range(2)]
        bias = torch.randn(2 * window[1] - 1, 2 * window[0] - 1, heads).permute(2, 1, 0)

        def attend(q, k, v, bias=None):
            return ops.topk_attention(q, k, v, window, count, bias, scale=scale)

        return attend, qkv + [bias] * (seed % 3 > 0)
    shape = (batch, *own, rng.choice([1, heads]), 2 * count)
    index = torch.randint(
        -2, math.prod(other) + 2, shape, dtype=rng.choice([torch.int, torch.long])
    )
    slots = [rng.choice([1, n, n]) for n in (batch, *own, heads, count)][rng.randint(0, 3) :]
    inputs = [*qkv, index[..., ::2], *[torch.randn(slots)] * (seed % 3 > 0)]
    return partial(ops.indexed_attention, scale=scale), inputs


def sdpa(q, k, v, mask):
    """`mask` is (B, H, W, heads, keys)."""
    out = F.scaled_dot_product_attention(
        *(x.flatten(1, 2).transpose(1, 2) for x in (q, k, v, mask))
    )
    return out.transpose(1, 2).unflatten(1, q.shape[1:3])


def test_indexed_attention_is_sdpa_with_a_mask():
    def masked(q, k, v, index, bias):
        return sdpa(q, k, v, bias.new_full((2, 3, 4, 2, 10), -torch.inf).scatter(4, index, bias))

    qkv = torch.randn(2, 3, 4, 2, 6), torch.randn(2, 5, 2, 2, 6), torch.randn(2, 5, 2, 2, 3)
    index = torch.rand(2, 3, 4, 2, 10).argsort()[..., :4]
    with use_backend("reference"):
        inputs = [*qkv, index, torch.randn(index.shape)]
        assert_agrees(ops.indexed_attention, inputs, "cpu", torch.float64, masked)


def test_topk_attention_is_sdpa_on_the_best_keys_of_each_window():
    def masked(q, k, v, bias):
        mask = q.new_full((1, 6, 7, 2, 6, 7), -torch.inf)
        for y, x, i, j in torch.cartesian_prod(*map(torch.arange, (6, 7, 3, 5))).tolist():
            row, column = min(max(y - 1, 0), 3) + i, min(max(x - 2, 0), 2) + j
            mask[0, y, x, :, row, column] = bias[:, y - row + 2, x - column + 4]
        logits = (torch.einsum("bijhd,bklhd->bijhkl", q, k) / 2 + mask).flatten(4)
        return sdpa(q, k, v, mask.flatten(4).scatter(4, logits.argsort()[..., :-4], -torch.inf))

    def attend(q, k, v, bias):
        return ops.topk_attention(q, k, v, (3, 5), 4, bias)

    with use_backend("reference"):
        inputs = [*torch.randn(3, 1, 6, 7, 2, 4), torch.randn(2, 5, 9)]
        assert_agrees(attend, inputs, "cpu", torch.float64, masked)


def test_linear_attention_is_timms_with_the_same_feature_map():
    layer = pytest.importorskip("timm.models.efficientvit_mit").LiteMLA(8, 8, eps=0)

    def theirs(q, k, v):
        q, k, v = (x.flatten(1, 2).transpose(1, 2) for x in (q, k, v))
        out = layer._attn(F.elu(q) + 1, F.elu(k) + 1, F.pad(v, (0, 1), value=1))
        return out.transpose(1, 2).unflatten(1, (5, 6))

    inputs = torch.randn(3, 2, 5, 6, 2, 8)
    inputs[:2, :, 0] = 0  # where the feature map's two pieces meet
    with use_backend("reference"):
        assert_agrees(ops.linear_attention, inputs, "cpu", oracle=theirs)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("backend", FAST)
def test_any_arguments(operation, backend, on, sanitized):
    slow = backend == "triton" and on.type == "cpu"
    for seed in range(4 if slow else 24):
        assert_agrees(*drawn(operation, seed, 6 if slow else 19), on)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("backend", FAST)
def test_any_precision(operation, dtype, backend, on):
    if backend == "triton" and (
        dtype == torch.float64 or (on.type, dtype) == ("cpu", torch.bfloat16)
    ):
        pytest.skip("Triton lacks this type here")
    assert_agrees(*drawn(operation, 1, 6), on, dtype)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_autocast_empty_batches_and_the_check_on_first_use(operation):
    attend, inputs = drawn(operation, 2, 9)
    with attnzoo.explain_backends() as choices:
        wanted = results(attend, *inputs)[0]
    assert [choice.backend for choice in choices] == ["cpu"]
    with torch.autocast("cpu", torch.bfloat16):
        assert attend(*inputs).dtype == torch.bfloat16
    for backend in ("cpu", "portable", "reference"):
        with use_backend(backend):
            out, *grads = results(attend, *(x[:0] if x.ndim == 5 else x for x in inputs))
        assert out.shape == (0, *wanted.shape[1:]) and not any(grad.any() for grad in grads)


@pytest.mark.parametrize("backend", [*FAST, "reference"])
def test_a_scale_for_each_head(backend, on):
    def both(q, k, v, index, scale):
        listed = ops.indexed_attention(q, k, v, index, scale=scale)
        return listed + ops.topk_attention(q, k, v, 3, 4, scale=scale)

    def by_hand(q, k, v, index, scale):
        return both(q * scale[:, None], k, v, index, 1.0)

    inputs = [*torch.randn(3, 1, 3, 4, 2, 4), torch.randint(12, (1, 3, 4, 1, 3)), torch.randn(2)]
    assert_agrees(both, inputs, on, oracle=by_hand)


@pytest.mark.parametrize("backend", [*FAST, "reference"])
def test_empty_slots_and_keys_listed_twice(backend, on):
    q, k, v = (
        torch.zeros(1, 1, 3, 1, 2),
        torch.zeros(1, 2, 2, 1, 2),
        torch.eye(4).view(1, 2, 2, 1, 4),
    )
    k[0, 0, 0] = v[0, 0, 0] = torch.nan  # no query lists it
    index = torch.tensor([[1, 1, 3, -1], [4, -(2**40), 2**32 + 1, -1], [2, 3, 1, 1]])
    bias = torch.tensor([[0, 0, 0, torch.nan], [0.0] * 4, [-torch.inf] * 4])
    inputs = q, k, v, index.view(1, 1, 3, 1, 4), bias[:, None]
    out, *grads = results(ops.indexed_attention, *(x.to(on) for x in inputs))
    wanted = torch.tensor([[0, 2 / 3, 0, 1 / 3], [0] * 4, [0] * 4])
    torch.testing.assert_close(out.cpu().view(3, 4), wanted)
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("backend", FAST)
def test_ties_are_all_kept(backend, on):
    q, k, v = torch.randint(-1, 2, (3, 1, 5, 6, 1, 3)).float()
    bias = torch.randint(-1, 2, (1, 9, 9)) * torch.tensor([1, 1e30, 1])[torch.arange(9) % 3]
    bias[0, ::2, 1::3] = -torch.inf

    def attend(q, k, v, bias):
        return ops.topk_attention(q, k, v, 5, 7, bias.clamp(max=1), scale=1.0)

    assert_agrees(attend, [q, k, v, bias], on)
    flat = partial(ops.topk_attention, window_size=5, keys=2)
    whole = partial(ops.sliding_attention, window_size=5)
    assert_agrees(flat, [q, torch.ones_like(k), v], on, oracle=whole)


@pytest.mark.parametrize("backend", FAST)
def test_a_key_that_is_not_a_number_is_never_dropped(backend, on):
    q, k, v = torch.randn(3, 1, 4, 8, 1, 3, device=on)
    k[0, 0, 0] = torch.nan
    sees_it = torch.zeros(4, 8, dtype=torch.bool)
    sees_it[:2, :2] = True
    assert torch.equal(ops.topk_attention(q, k, v, 3, 2).isnan().cpu()[0, :, :, 0, 0], sees_it)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("level", [-15.0, -1e4, 1e4])
def test_linear_attention_keeps_its_denominator_safe(level, backend, on):
    q, k, v = torch.randn(3, 1, 9, 9, 1, 4)
    out, *grads = results(ops.linear_attention, q + level, k + level, v * 0 + 2)
    torch.testing.assert_close(out, torch.full_like(out, 0 if level < -100 else 2))
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("backend", ["cpu"])
def test_tall_maps_and_any_number_of_threads(operation, backend, on):
    attend, more = {
        "indexed": (ops.indexed_attention, [torch.randint(700, (1, 141, 5, 1, 9))]),
        "topk": (lambda *x: ops.topk_attention(*x[:3], (31, 3), 9, x[3]), [torch.randn(1, 61, 5)]),
        "linear": (ops.linear_attention, []),
    }[operation]
    inputs, found, before = [*torch.randn(3, 1, 141, 5, 1, 6), *more], [], torch.get_num_threads()
    assert_agrees(attend, inputs, on)
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(results(attend, *inputs))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_no_gathered_keys_are_kept(backend, on):
    q, k, v = torch.randn(3, 1, 4, 4, 1, 64, requires_grad=True)
    index, sizes = torch.randint(16, (1, 4, 4, 1, 32)), {}

    def note(x):
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        out = ops.indexed_attention(q, k, v, index)
    assert out.requires_grad and 0 < sum(sizes.values()) < 8 * k.nbytes


class All(nn.Module):
    def forward(self, x, index):
        q, k, v = x.unbind(3)
        listed = ops.indexed_attention(q, k, v, index, x[..., 0, :, :1])
        return listed + ops.topk_attention(q, k, v, (3, 5), 4) + ops.linear_attention(q, k, v)


def all_inputs(batch, height, width):
    index = torch.randint(-1, height * width, (batch, height, width, 1, 5))
    return torch.randn(batch, height, width, 3, 2, 4), index


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_they_compile_as_one_graph(backend):
    compiled = torch.compile(All(), fullgraph=True, dynamic=backend == "cpu", backend="aot_eager")
    with use_backend(backend):
        assert_agrees(compiled, all_inputs(2, 9, 11), "cpu", oracle=All())


def test_portable_has_second_and_forward_derivatives():
    x, index = all_inputs(1, 3, 4)
    function, x = partial(All(), index=index), x.double().requires_grad_()
    with use_backend("portable"):
        assert torch.autograd.gradgradcheck(function, x, fast_mode=True)
        assert torch.autograd.gradcheck(function, x, fast_mode=True, check_forward_ad=True)
    torch.testing.assert_close(torch.func.vmap(function)(x[None])[0], function(x))


@pytest.mark.filterwarnings("ignore")
def test_portable_exports_for_any_size():
    runtime = pytest.importorskip("onnxruntime")
    sizes = dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)
    with use_backend("portable"), torch.no_grad():
        traced = torch.export.export(All(), all_inputs(2, 21, 37), dynamic_shapes=(sizes, sizes))
    model = torch.onnx.export(traced, verbose=False).model_proto.SerializeToString()
    x, index = all_inputs(3, 7, 10)
    (found,) = runtime.InferenceSession(model).run(None, {"x": x.numpy(), "index": index.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), All()(x, index))


def test_macs_count_the_algorithms():
    inputs, channels = all_inputs(1, 6, 7), 6 * 7 * 2 * 4
    wanted = channels * (2 * 5 + (15 + 4) + (2 * 4 + 1))
    assert macs(All(), *inputs) == wanted
    with FlopCounterMode(display=False) as counter:
        All()(*inputs)
    assert counter.get_total_flops() == 2 * wanted


def test_the_check_forgives_a_near_tie_but_not_a_wrong_choice(monkeypatch):
    operator, cpu = OPERATORS["pruned_attention"], BACKENDS["cpu"]
    args = (*torch.zeros(3, 1, 2, 2, 2, 8, requires_grad=True), None, Box.around(7), 20, 0.2)
    assert attnzoo.backend_status("cpu")["cpu"] is None
    kernel = cpu.kernels["pruned_attention"].run

    def fault(run, near_tie=topk.NEAR_TIE):
        monkeypatch.setitem(cpu.kernels, "pruned_attention", Kernel(run))
        monkeypatch.setattr(topk, "NEAR_TIE", near_tie)
        with use_backend("portable"):
            return Trial(variant_of("cpu", operator, args)).verdict(False).fault

    def rounding_otherwise(q, k, v, _, box, *rest):
        return kernel(q, k, v, 3e-5 * torch.arange(338.0).cos().view(2, 13, 13), box, *rest)

    assert "is wrong" in fault(rounding_otherwise, 0)
    assert fault(rounding_otherwise, 1e-4) is None
    assert "is wrong" in fault(lambda *x: kernel(*x[:5], 21, x[6]))


@pytest.mark.parametrize("backend", ["triton"])
def test_triton_says_what_it_declines(backend, on):
    q, k, v = torch.zeros(3, 1, 2, 2, 1, 4, device=on, requires_grad=True)
    with pytest.raises(RuntimeError, match="at most about 21×21, not 25×25"):
        ops.topk_attention(q, k, v, 25, 4)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="atomics"):
            ops.indexed_attention(q, k, v, q.long())
    finally:
        torch.use_deterministic_algorithms(False)


X, INDEX = torch.zeros(1, 3, 4, 2, 5), torch.zeros(1, 3, 4, 1, 6, dtype=torch.long)


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (ops.indexed_attention, (X, X, X, INDEX.float()), "int32 or int64 .* not torch.float32"),
        (ops.indexed_attention, (X, X, X, INDEX[0]), r"index must be .* not \(3, 4, 1, 6\)"),
        (ops.indexed_attention, (X, X, X, INDEX[..., :0]), "K above 0"),
        (ops.indexed_attention, (X, X, X, INDEX.expand(1, 3, 4, 3, 6)), "heads or 1"),
        (ops.indexed_attention, (X, X, X, INDEX, X), r"broadcast to \(1, 3, 4, 2, 6\)"),
        (ops.indexed_attention, (X, X, X, INDEX, INDEX), "bias must be floats"),
        (ops.indexed_attention, (X, X[:, :0], X[:, :0], INDEX), "no pixels"),
        (ops.topk_attention, (X, X, X, 4, 2), "odd size, not 4"),
        (ops.topk_attention, (X, X, X, 3, 0), "keys must be .* not 0"),
        (ops.topk_attention, (X, X, X, 3, 0.5), "keys must be .* not 0.5"),
        (ops.topk_attention, (X, X[:, :1], X[:, :1], 3, 2), "q and k must have one shape"),
        (ops.topk_attention, (X, X, X, (3, 1), 2, X[0, 0]), r"bias must be \(2, 5, 1\)"),
        (ops.linear_attention, (X, X[..., :4], X), "one head_dim in q and k"),
        (ops.linear_attention, (X, X, X.double()), "one float type"),
        (ops.normalize_heads, (INDEX,), "must be floats, not torch.int64"),
    ],
)
def test_a_bad_argument_is_named(function, args, message):
    with pytest.raises(ValueError, match=message):
        function(*args)


def test_what_is_no_tensor_is_named():
    for name, function, args in [
        ("index", ops.indexed_attention, (X, X, X, [0, 1])),
        ("bias", ops.topk_attention, (X, X, X, 3, 2, 1.0)),
        ("gain", ops.normalize_heads, (X, 10.0)),
    ]:
        with pytest.raises(TypeError, match=f"{name} must be a tensor"):
            function(*args)
