"""The CPU backend's kernels against their definitions, at sizes that fit no vector or strip."""

import copy
import random

import pytest
import torch
from torch import nn

from attnzoo import explain_backends, ops, use_backend
from attnzoo.backends.cpu import rolling
from attnzoo.backends.cpu.backend import CPU
from attnzoo.blocks.window import WindowAttention
from attnzoo.dispatch.variants import leaves, mapped
from attnzoo.fusion import READERS, Conv, Linear, operators
from attnzoo.fusion.padding import Padding
from attnzoo.ops.attention import dense_attention
from attnzoo.ops.box import Box
from attnzoo.ops.group import group_attention
from attnzoo.ops.norm import BiasFreeNorm
from attnzoo.ops.pooling import tea_attention

WHOLE = Padding(1, 1)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def trained(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 1)
    return module


def weights(module):
    return READERS[type(module)](trained(module))


def sliced(*shape):
    """One of three maps that lie side by side, as q, k and v do. The others are NaN."""
    packed = torch.full((*shape[:3], 3, *shape[3:]), torch.nan)
    packed[:, :, :, 1] = torch.randn(shape)
    return packed[:, :, :, 1]


def results(function, args):
    """The outputs, and the gradient of every tensor that is not a frozen parameter."""

    def leaf(x):
        return x.detach().requires_grad_(x.requires_grad or not isinstance(x, nn.Parameter))

    args = mapped(lambda x: leaf(x) if isinstance(x, torch.Tensor) else x, args)
    inputs = [x for x in leaves(args) if isinstance(x, torch.Tensor) and x.requires_grad]
    outputs = [y for y in leaves(function(*args)) if y is not None]
    seeded = torch.Generator().manual_seed(1)
    grads = [torch.randn(y.shape, generator=seeded).to(y.dtype) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, inputs, grads)]


def in_float64(args):
    def widened(x):
        if isinstance(x, nn.Parameter):
            return nn.Parameter(x.double(), x.requires_grad)
        return copy.deepcopy(x).double() if hasattr(x, "double") else x

    return mapped(widened, tuple(args))


def assert_matches(found, expected):
    for ours, exact in zip(found, expected, strict=True):
        bound = 1e-5 * max(float(exact.detach().abs().max()), 1)
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=bound)


def check(operator, *args):
    path = CPU.kernels[operator.__name__]
    assert path.why_not(*args) is None
    with use_backend("reference"):
        expected = results(operator, in_float64(args))
    assert_matches(results(path.run, args), expected)


WIDTHS = [(3, 1, 5), (7, 16, 48), (97, 60, 180), (1000, 33, 17), (200, 130, 70)]


@pytest.mark.parametrize(("rows", "inputs", "outputs"), WIDTHS)
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("normalised", [True, False])
def test_norm_linear(rows, inputs, outputs, bias, normalised):
    norm = weights(nn.LayerNorm(inputs, eps=1e-2, bias=bias)) if normalised else None
    layer = weights(nn.Linear(inputs, outputs, bias))
    check(operators.norm_linear, torch.randn(2, rows, inputs) + 3, norm, layer, WHOLE)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), WIDTHS)
@pytest.mark.parametrize("gelu", [True, False])
@pytest.mark.parametrize("residual", [True, False])
def test_linear_add(rows, inputs, outputs, gelu, residual):
    x = torch.randn(outputs, rows).T if residual else None
    hidden = 3 * torch.randn(inputs, rows).T
    check(operators.linear_add, hidden, WHOLE, gelu, weights(nn.Linear(inputs, outputs)), x)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), WIDTHS[1:])
def test_norm_linear_with_a_norm_that_keeps_the_mean(rows, inputs, outputs):
    layers = map(weights, (BiasFreeNorm(inputs), nn.Linear(inputs, outputs)))
    check(operators.norm_linear, torch.randn(rows, inputs) + 3, *layers, WHOLE)


def test_frozen_weights_still_pass_gradients_on():
    layer = weights(nn.Linear(20, 9).requires_grad_(False))
    check(operators.norm_linear, torch.randn(50, 20), weights(nn.LayerNorm(20)), layer, WHOLE)


@pytest.mark.parametrize(("rows", "dim", "hidden"), WIDTHS)
@torch.no_grad()
def test_mlp(rows, dim, hidden):
    modules = map(weights, (nn.LayerNorm(dim), nn.Linear(dim, hidden), nn.Linear(hidden, dim)))
    args = (torch.randn(rows, dim), *modules, WHOLE)
    assert CPU.kernels["mlp"].why_not(*args) is None
    assert_matches([CPU.kernels["mlp"].run(*args)], [operators.mlp(*in_float64(args))])


@pytest.mark.parametrize("seed", range(40))
@torch.no_grad()
def test_window_layer(seed):
    draw = random.Random(seed)
    window, heads = draw.choice([4, 5, 7, 8, 9, 16, 24]), draw.randint(1, 3)
    dim, shift = heads * draw.choice([1, 5, 10, 16, 33]), draw.randrange(window) * (seed % 2)
    block = trained(WindowAttention(dim, num_heads=heads, window_size=window, shift=shift))
    if seed >= 28:
        block.window_size = window = (window, draw.choice([4, 6, 11, 16]))
        block.shift = shift = (shift, draw.randrange(window[1]))
        block.bias.data = torch.randn(Box.fixed(window).bias_shape(heads))
    for layer, odds in ((block, 0.2), (block.qkv, 0.3), (block.proj, 0.3)):
        layer.bias = None if draw.random() < odds else layer.bias
    norm = trained(nn.LayerNorm(dim, eps=1e-2)) if seed % 3 else None
    x = torch.randn(2, dim, draw.randint(1, 35), draw.randint(1, 35)).permute(0, 2, 3, 1)
    layers = [layer and READERS[type(layer)](layer) for layer in (norm, block.qkv, block.proj)]
    padding, box = Padding(dim // heads, dim // heads), Box.fixed(window, shift)
    args = (x, *layers, heads, padding, block.bias, box, block.scale)
    assert CPU.kernels["window_layer"].why_not(*args) is None
    found = CPU.kernels["window_layer"].run(*args)
    x, norm, block = in_float64([x, norm, block])
    with use_backend("reference"):
        assert_matches([found], [x + block(norm(x)) if norm else block(x)])


@torch.no_grad()
def test_a_changed_window_attention_is_not_fused_away(monkeypatch):
    class Doubled(WindowAttention):
        def attend(self, q, k, v):
            return 2 * super().attend(q, k, v)

    plain, doubled, x = WindowAttention(8), Doubled(8), torch.randn(1, 9, 9, 8)
    doubled.load_state_dict(plain.state_dict())
    torch.testing.assert_close(doubled(x), 2 * plain(x), rtol=1e-4, atol=1e-8)
    plain.attend = lambda q, k, v: 0 * v
    assert not plain(x).any()
    del plain.attend
    plain.shift = 9
    with pytest.raises(ValueError, match="shift must be"):
        plain(x)
    monkeypatch.setattr(WindowAttention, "attend", lambda self, q, k, v: 0 * v)
    assert not WindowAttention(8)(x).any()


@torch.no_grad()
def test_heads_need_not_fill_the_width():
    block, x = WindowAttention(16, num_heads=1), torch.randn(1, 9, 9, 16)
    block.head_dim, block.qkv, block.proj = 4, nn.Linear(16, 12), nn.Linear(4, 16)
    q, k, v = block.qkv(x).unflatten(3, (3, 1, 4)).unbind(3)
    torch.testing.assert_close(block(x), block.proj(block.attend(q, k, v).flatten(3)))


@torch.no_grad()
def test_gelu_is_as_exact_as_float32_allows():
    x = torch.cat([torch.linspace(-12, 12, 9999), torch.tensor([-1e30, 1e30])])[:, None]
    identity = Linear(torch.ones(1, 1), None)
    found = CPU.kernels["linear_add"].run(x, WHOLE, True, identity, None)
    torch.testing.assert_close(found.double(), nn.GELU()(x.double()), rtol=3e-7, atol=3e-7)


MAPS = [(1, 1, 1, 1, 2), (2, 3, 7, 3, 10), (3, 41, 5, 2, 16), (1, 9, 23, 2, 45)]


@pytest.mark.parametrize("shape", MAPS)
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("gated", [True, False])
def test_depthwise_conv(shape, bias, gated):
    x = sliced(*shape).flatten(3)
    weight, bias = torch.randn(x.shape[3], 1, 3, 3) / 3, torch.randn(x.shape[3]) if bias else None
    check(operators.depthwise_conv, x, Conv(weight, bias, len(weight)), WHOLE, gated)


@pytest.mark.parametrize("shape", [(1, 1, 1, 2), (2, 2, 46, 7), (2, 67, 3, 16), (1, 33, 95, 20)])
@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_linear_depthwise_and_gated_mlp(shape, bias, monkeypatch):
    monkeypatch.setattr(rolling, "TASKS_PER_THREAD", 0)
    dim, hidden = shape[3], 2 * shape[3] + 1
    conv = nn.Conv2d(2 * hidden, 2 * hidden, 3, padding=1, groups=2 * hidden, bias=bias)
    layers = nn.Linear(dim, 2 * hidden, bias), conv, nn.Linear(hidden, dim, bias)
    fc1, conv, fc2 = (READERS[type(layer)](layer) for layer in layers)
    first = (sliced(*shape), weights(nn.LayerNorm(dim, eps=1e-2)), fc1, conv)
    for name, args in (("linear_depthwise", first), ("gated_mlp", (*first, fc2))):
        path, args = CPU.kernels[name], (*args, WHOLE)
        assert path.why_not(*args) is None
        assert_matches(path.run(*args), getattr(operators, name)(*in_float64(args)))
        separate = getattr(operators, name).__wrapped__(*args)
        assert all(map(torch.equal, path.run(*args), separate))


@pytest.mark.parametrize("shape", [*MAPS, (1, 6, 6, 3, 5), (1, 4, 4, 1, 1)])
@pytest.mark.parametrize(("radius", "spread"), [(7, 0), (7, 0.3), (1, 1)])
def test_resample(shape, radius, spread):
    kernels = tuple(spread * torch.randn(2, shape[3] * shape[4], 1, 3, 3))
    check(operators.resample_pair, sliced(*shape), sliced(*shape), kernels, radius, WHOLE)


@pytest.mark.parametrize("shape", MAPS)
@pytest.mark.parametrize("grid", [1, 4, 5])
def test_average_pool(shape, grid):
    check(ops.average_pool, sliced(*shape), grid)


@pytest.mark.parametrize("shape", MAPS)
@pytest.mark.parametrize("grid", [(4, 4), (1, 3), (7, 5)])
@pytest.mark.parametrize("blend", [True, False])
def test_pooled_attention(shape, grid, blend):
    keys, values = torch.randn(2, shape[0], *grid, *shape[3:])
    blended = (torch.randn(shape), torch.tensor([0.7, -0.4])) if blend else (None, None)
    check(ops.pooled_attention, sliced(*shape), keys, values, 0.3, *blended)


@pytest.mark.parametrize("shape", MAPS)
@pytest.mark.parametrize(("window", "dilation", "grid"), [(15, 1, 4), (3, 2, 1), (5, 1, 7)])
@torch.no_grad()
def test_tea_attention(shape, window, dilation, grid):
    bias = torch.randn(shape[3], 2 * window - 1, 2 * window - 1) if grid > 1 else None
    box, alpha = Box.around(window, dilation), torch.tensor([0.7, -0.4])
    args = (*(sliced(*shape) for _ in "qkv"), bias, box, 0.3, grid, alpha)
    assert CPU.kernels["tea_attention"].why_not(*args) is None
    with use_backend("reference"):
        assert_matches(
            [CPU.kernels["tea_attention"].run(*args)], [tea_attention(*in_float64(args))]
        )


@pytest.mark.parametrize("shape", MAPS)
def test_channel_attention(shape):
    q, k, v = (sliced(*shape) for _ in "qkv")
    check(ops.channel_attention, q, k, v, 3 * torch.randn(shape[3]), None)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1, 2), (2, 3, 9, 2, 10), (1, 70, 4, 1, 17)])
@pytest.mark.parametrize(("count", "window"), [(8, 7), (8, 1), (4, 3)])
def test_group_attention(shape, count, window):
    q, k, v = (sliced(*shape[:3], count, *shape[3:]) for _ in "qkv")
    biases = torch.randn(count, count, shape[3], 2 * window - 1, 2 * window - 1)
    check(group_attention, q, k, v, biases, 0.3)


@pytest.mark.parametrize("shape", MAPS)
def test_dense_attention(shape):
    check(dense_attention, *(sliced(*shape) for _ in "qkv"), 0.3)


@pytest.mark.parametrize("size", [2, 10, 16, 45])
@pytest.mark.parametrize("learned", [False, True])
def test_normalize_heads_is_torchs_normalize(size, learned):
    x = torch.randn(2, 5, 7, 2, 3, size)[:, :, :, 1]
    x[0, 0, 0, 0] = 0
    leaves = [x.requires_grad_(), torch.randn(3, requires_grad=True)][: 1 + learned]
    with explain_backends() as choices:
        found = ops.normalize_heads(*leaves)
    assert [choice.backend for choice in choices] == ["cpu"]
    wanted = torch.nn.functional.normalize(x.double(), dim=-1)
    wanted = (wanted * leaves[1][:, None] if learned else wanted).float()
    with use_backend("reference"):
        defined = ops.normalize_heads(*leaves)
    dout = torch.randn_like(found)
    results = [(y, *torch.autograd.grad(y, leaves, dout)) for y in (found, defined, wanted)]
    for ours in results[:2]:
        torch.testing.assert_close(ours, results[2], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("size", "inputs", "outputs"),
    [((1, 1, 1025), 24, 25), ((3, 47, 45), 33, 70), ((1, 32, 32), 65, 32)],
)
@pytest.mark.parametrize("channels_first", [False, True])
def test_convolve_tiles(size, inputs, outputs, channels_first):
    x = torch.randn(*size, inputs)
    x = x.movedim(3, 1).contiguous().movedim(1, 3) if channels_first else x
    conv = weights(nn.Conv2d(inputs, outputs, 3, padding=1, bias=channels_first))
    check(operators.convolve_tiles, x, conv)


@pytest.mark.parametrize("shape", [(1, 1, 2, 3), (2, 17, 27, 40)])
@torch.no_grad()
def test_gelu_and_local(shape):
    bias = torch.randn(shape[3]) if shape[0] > 1 else None
    args = 3 * torch.randn(shape), torch.randn(shape[3], 1, 5, 5) / 5, bias
    kernel = CPU.kernels["gelu_and_local"]
    assert kernel.why_not(*args) is None
    assert_matches([kernel.run(*args)], [operators.gelu_and_local(*in_float64(args))])
