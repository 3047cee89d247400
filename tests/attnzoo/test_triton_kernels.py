"""Every Triton kernel against the definitions in float64. Without a GPU they are interpreted."""

import math

import pytest
import torch

from attnzoo import use_backend
from attnzoo.dispatch import BACKENDS
from attnzoo.fusion import Conv, Linear, Norm
from attnzoo.fusion.operators import (
    convolve,
    depthwise_conv,
    layer_norm,
    linear_add,
    mlp,
    norm_linear,
    resample_pair,
)
from attnzoo.fusion.packing import pack
from attnzoo.fusion.padding import Padding
from attnzoo.ops.attention import box_attention
from attnzoo.ops.box import Box
from attnzoo.ops.channel import channel_attention
from attnzoo.ops.norm import unit_heads
from attnzoo.ops.pooling import downsampled_attention, tea_attention

triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")
backend = pytest.importorskip("attnzoo.backends.triton.backend")
KERNELS = BACKENDS["triton"].kernels
pytestmark = pytest.mark.usefixtures("sanitized")

GPU = torch.cuda.is_available()
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
HALVES = [torch.float16, torch.bfloat16] if GPU else [torch.float16]
DTYPES = [torch.float32, *HALVES] if GPU else [torch.float32]


@pytest.fixture
def randn(device):
    torch.manual_seed(0)
    return lambda *shape, dtype=torch.float32: torch.randn(shape).to(device, dtype)


def assert_agrees(operator, call, inputs, dtype, slack=1):
    """`call(function, *inputs)` has the same results and gradients with the kernel as without."""
    path = KERNELS[operator.__name__]

    def kernel(*args):
        reason = path.why_not(*args)
        if "in float32, its heads" in str(reason) and not backend.hardware(args[0].device).roomy:
            pytest.skip(reason)
        assert reason is None
        return path.run(*args)

    def results(function, leaves):
        outputs = call(function, *leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        seeded = torch.Generator().manual_seed(1)
        weights = [torch.randn(y.shape, generator=seeded).to(dtype).to(y) for y in outputs]
        return *outputs, *torch.autograd.grad(outputs, leaves, weights)

    got = results(kernel, [x.clone().requires_grad_() for x in inputs])
    with use_backend("reference"):
        wanted = results(operator, [x.double().requires_grad_() for x in inputs])
    for index, (a, b) in enumerate(zip(got, wanted, strict=True)):
        assert a.shape == b.shape
        assert (a - b).norm() <= slack * TOLERANCE[dtype] * b.norm().clamp(min=1), index
    with torch.no_grad():
        inferred = call(kernel, *inputs)
    torch.testing.assert_close(inferred[0] if isinstance(inferred, tuple) else inferred, got[0])


@pytest.mark.skipif(GPU, reason="it watches the interpreter")
@pytest.mark.parametrize(("step", "fault"), [(4, "out of bounds"), (2, "two programs race")])
def test_the_sanitizer_sees_a_fault(step, fault):
    @triton.jit
    def fill(X, step):
        tl.store(X + tl.program_id(0) * step + tl.arange(0, 4), 1.0)

    fill[(2,)](torch.zeros(8), 4)
    with pytest.raises(triton.TritonError, match=fault):
        fill[(2,)](torch.zeros(7), step)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("box", "shape"),
    [
        (Box.around(15), (1, 9, 35, 1, 30)),
        (Box.around(19), (1, 34, 3, 1, 16)),
        (Box.around(5, dilation=2), (1, 17, 5, 2, 10)),
        (Box.around(1), (2, 3, 2, 1, 1)),
        (Box.fixed(8, 4), (2, 8, 16, 2, 32)),
        (Box.fixed(16, 8), (1, 9, 26, 1, 45)),
        (Box.fixed(12, 5), (1, 19, 6, 1, 16)),
        (Box.fixed(3, 1), (1, 7, 14, 1, 128)),
    ],
    ids=str,
)
def test_box_attention_where_tiles_and_windows_meet_awkwardly(box, shape, dtype, randn):
    side = 2 * box.rows.window - 1
    inputs = randn(*shape[:3], 3, *shape[3:], dtype=dtype), randn(shape[3], side, side)
    scale = shape[-1] ** -0.5
    assert_agrees(
        box_attention, lambda f, x, bias: f(*x.unbind(3), bias, box, scale, True), inputs, dtype
    )


def paired(box):
    return Box(*(span._replace(paired=True) for span in box))


WIDE = {
    "zeros in a halo": (Box.fixed((16, 8), halo=(4, 0), zero_pad=True), (18, 5), (18, 5)),
    "wide tiles": (Box.fixed((4, 16), (2, 8), halo=(0, 2)), (5, 19), (5, 19)),
    "tall tiles, one a window": (Box.fixed((16, 4), (8, 2), zero_pad=True), (19, 5), (19, 5)),
    "dilated windows": (Box.fixed((4, 3), 1, dilation=(3, 2)), (26, 3), (26, 3)),
    "coarse keys": (Box.fixed((24, 8), (12, 0)), (38, 4), (19, 2)),
    "anchors ask": (paired(Box.fixed((8, 40), (0, 20))), (2, 12), (8, 48)),
    "anchors answer": (paired(Box.fixed((32, 8), (16, 0))), (36, 4), (18, 2)),
    "a paired halo across tiles": (paired(Box.fixed((6, 4), halo=(3, 0))), (15, 4), (15, 4)),
    "sliding over coarse keys": (Box.around((15, 1)), (45, 2), (15, 2)),
    "sliding over fine keys": (Box.around((1, 14)), (2, 20), (2, 40)),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", WIDE)
def test_box_attention_beyond_squares(name, dtype, randn):
    """Each map is long enough on one axis for tiles that are at neither border."""
    box, queries, keys = WIDE[name]
    box = box.between(queries, keys)
    maps = [(queries, 10), (keys, 10), (keys, 20)]
    inputs = [randn(1, *sides, 1, width, dtype=dtype) for sides, width in maps]
    inputs.append(randn(*box.bias_shape(1)))
    assert_agrees(box_attention, lambda f, *x: f(*x, box, 0.3, True), inputs, dtype)


def test_a_tile_is_oblong_only_where_that_saves_visits():
    from attnzoo.backends.triton.box_plan import axis_plans

    def shape(box):
        y, x = axis_plans(box)
        return y.tile, x.tile, y.visits * x.visits

    assert shape(Box.around(15)) == shape(Box.fixed(16, halo=4)) == (8, 8, 9)
    assert shape(Box.fixed(16)) == shape(Box.fixed((8, 32))) == (8, 8, 4)
    assert shape(Box.fixed((4, 16))) == (4, 16, 1)
    assert shape(Box.fixed((16, 4), halo=2)) == (16, 4, 4)


def test_values_that_are_too_wide_are_refused():
    q, v = torch.zeros(1, 2, 2, 1, 8), torch.zeros(1, 2, 2, 1, 129)
    assert KERNELS["box_attention"].why_not(q, q, v, None, Box.around(3), 0.1).endswith("not 129")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("size", "learned"), [(30, True), (10, False), (128, True)])
def test_unit_heads(size, learned, dtype, randn):
    inputs = [randn(2, 5, 7, 3, 2, size, dtype=dtype), *[randn(2)] * learned]
    assert_agrees(unit_heads, lambda f, x, gain=None: f(x[:, :, :, 1], gain), inputs, dtype)


def test_heads_shorter_than_epsilon_are_divided_by_it(randn):
    x = randn(1, 1, 2, 2, 5) * 1e-13
    x[:, :, 0] = 0
    assert_agrees(unit_heads, lambda f, *x: f(*x), [x, randn(2)], torch.float32)


@pytest.mark.parametrize("compiled", [False, True])
def test_in_99_kb_only_gradients_refuse_float32_heads_of_96(compiled, monkeypatch):
    def refusal(q, bias):
        return q + 1, KERNELS["box_attention"].why_not(q, q, q, bias, Box.around(3), 0.1, False)

    monkeypatch.setattr(backend, "WITHOUT_GPU", backend.Hardware(4, 99 * 1024))
    refusal = torch.compile(refusal, fullgraph=True, backend="eager") if compiled else refusal
    q, bias = torch.zeros(1, 2, 2, 1, 96), torch.zeros(1, 5, 5, requires_grad=True)
    assert refusal(q, bias)[1].endswith("at most 64 channels here, not 96")
    assert refusal(q, bias.detach())[1] is None
    assert refusal(q.half(), bias)[1] is None
    with torch.no_grad():
        assert refusal(q, bias)[1] is None


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("shape", "grid"), [((2, 9, 14, 2, 12), 4), ((1, 2, 7, 1, 40), 5)])
def test_pooled_branch(shape, grid, dtype, randn):
    qkv, box = randn(*shape[:3], 3, *shape[3:], dtype=dtype), Box.around(3)
    assert_agrees(downsampled_attention, lambda f, x: f(*x.unbind(3), 0.3, grid), [qkv], dtype)
    assert_agrees(
        tea_attention,
        lambda f, x, bias, alpha: f(*x.unbind(3), bias, box, 0.3, grid, alpha),
        [qkv, randn(shape[3], 5, 5), randn(2)],
        dtype,
        slack=2,
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "head", "kernel", "radius", "spread"),
    [
        ((2, 9, 11, 3, 32), 27, 3, 7, 0.2),
        ((1, 19, 10, 1, 5), 5, 5, 7, 2),
        ((1, 1, 3, 1, 1), 1, 1, 1, 1),
    ],
)
def test_resampling(shape, head, kernel, radius, spread, dtype, randn):
    padding = Padding(head, shape[4])
    inputs = [randn(*shape[:3], 3, shape[3], head, dtype=dtype)]
    inputs += [spread * randn(shape[3] * head, 1, kernel, kernel) for _ in range(2)]

    def call(f, x, *weights):
        return f(*padding.pad(x).unbind(3)[1:], weights, radius, padding)

    # A rounded offset can cross a pixel's edge, where the gradient jumps.
    assert_agrees(resample_pair, call, inputs, dtype, slack=5 if dtype == torch.float32 else 15)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_depthwise_conv(gated, dtype, randn):
    padding = Padding(21, 32)
    inputs = randn(2, 19, 9, 42, dtype=dtype), randn(42, 1, 3, 3), randn(42)
    assert_agrees(
        depthwise_conv,
        lambda f, x, *w: f(padding.pad(x), Conv(*w, 42), padding, gated),
        inputs,
        dtype,
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("size", "padded"), [(10, 16), (96, 96)])
def test_channel_attention(size, padded, dtype, randn):
    def call(f, x, temperature):
        mask = torch.where(torch.arange(padded, device=x.device) < size, 0, -torch.inf)
        padding = Padding(size, padded)
        return padding.crop(f(*padding.pad(x).unbind(3), 4 * temperature, mask))

    assert_agrees(
        channel_attention, call, [randn(2, 17, 19, 3, 2, size, dtype=dtype), randn(2)], dtype
    )


def layer(randn, *shape, bias=True):
    """A weight of this shape, and its bias."""
    return [randn(*shape) * math.prod(shape[1:]) ** -0.5, *[randn(shape[0])] * bias]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("operator", [norm_linear, linear_add, mlp], ids=lambda f: f.__name__)
@pytest.mark.parametrize(
    ("dim", "stream", "hidden", "bias"),
    [(180, 192, Padding(127, 128), True), (21, 21, Padding(10, 16), False)],
)
def test_linear_layers(dim, stream, hidden, bias, operator, dtype, randn):
    def call(f, x, *weights):
        pairs = (
            zip(weights[::2], weights[1::2], strict=True) if bias else ((w, None) for w in weights)
        )
        norm, up, down = Norm(*next(pairs), 1e-5), Linear(*next(pairs)), Linear(*next(pairs))
        x = Padding(dim, stream).pad(x)
        if operator is mlp:
            return f(x, norm, up, down, hidden)
        # The other half is a kernel too, called as it is so that it can't give way.
        other = linear_add if operator is norm_linear else norm_linear
        other = other if x.dtype == torch.float64 else KERNELS[other.__name__].run
        expand, contract = (f, other) if operator is norm_linear else (other, f)
        expanded, x = expand(x, norm, up, hidden)
        return contract(expanded, hidden, operator is linear_add, down, x)

    shapes = [(dim,), (2 * hidden.size, dim), (dim, 2 * hidden.size)]
    weights = [w for shape in shapes for w in layer(randn, *shape, bias=bias)]
    x = 1 + randn(*((4, 131, 67) if GPU else (1, 9, 15)), dim, dtype=dtype)
    assert_agrees(operator, call, [x, *weights], dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_layer_norm(dtype, randn):
    def call(f, x, *weights):
        return f(Padding(21, 32).pad(x), Norm(*weights, 1e-5))

    x = 1 + randn(2, 5, 7, 21, dtype=dtype)
    assert_agrees(layer_norm, call, [x, *layer(randn, 21)], dtype)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(("outputs", "shuffle"), [(45, 1), (64, 2), (27, 3)])
def test_convolution(outputs, shuffle, dtype, randn):
    def call(f, x, *weights):
        x = Padding(45, 48).pad(x)
        return f(x, Conv(*weights), shuffle, x if shuffle == 1 else None, shuffle == 3)

    inputs = randn(2, 9, 11, 45, dtype=dtype), *layer(randn, outputs, 45, 3, 3)
    assert_agrees(convolve, call, inputs, dtype)


def test_packing_strided_maps(randn):
    parts = randn(2, 5, 7, 3, 2, 35)[:, :, :, 1], randn(2, 5, 7, 2, 35), randn(2, 5, 7, 35, 2).mT
    assert torch.equal(KERNELS["pack"].run(*parts), pack.__wrapped__(*parts))
