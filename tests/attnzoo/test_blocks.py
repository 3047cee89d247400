"""The contract, the definitions that the blocks are built to, and their awkward inputs."""

import pytest
import torch
from torch.autograd import forward_ad

import attnzoo
from attnzoo.testing import check_block, perturb
from restorers.devices import peak_memory

NAMES = attnzoo.names()
VARIANTS = [
    ("global", {"position": "none", "dim": 45, "num_heads": 1}),
    ("window", {"window_size": 7, "shift": 3, "dim": 20, "num_heads": 2}),
    ("sliding", {"window_size": 5, "dilation": 4, "rel_pos_bias": False}),
    ("adaptive", {"window_size": 3, "offset_kernel": 5, "dim": 3, "num_heads": 3}),
    ("tea", {"adaptive": False, "grid": 3, "dim": 60}),
    ("rectangle", {"window_size": [3, 5], "layer_index": 3, "dim": 15, "num_heads": 3}),
    ("permuted", {"window_size": 6, "shifted": True, "dim": 7, "num_heads": 1}),
    ("anchored", {"window_size": (3, 9), "anchor_stride": 3, "layer_index": 3, "dim": 9}),
    ("grid", {"window_size": 3, "dilation": 2, "dim": 6}),
    ("conv", {"kernel_size": 5, "dim": 7}),
]


@pytest.mark.parametrize("name", NAMES)
def test_the_contract(name, device):
    check_block(name, device=device)


@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_the_contract_with_other_options(name, options, device):
    check_block(name, device=device, compiled=False, **options)


def test_inductor_gives_the_eager_result(device):
    block = perturb(attnzoo.build("sliding", dim=20, num_heads=2, window_size=5)).to(device)
    x = torch.randn(2, 7, 9, 20, device=device, requires_grad=True)
    results = []
    for call in (block, torch.compile(block, fullgraph=True, dynamic=False)):
        y = call(x)
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, *block.parameters()])])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_the_fast_path_of_a_block_gives_its_definition(name, device, fast_path_error):
    block = perturb(attnzoo.build_at(name, 60, layer_index=1)).to(device)
    x = torch.randn(2, 11, 18, 60, device=device)
    assert fast_path_error(block, x) < 1e-4


@pytest.mark.parametrize("name", NAMES)
def test_a_wrong_layout_is_named(name):
    block = attnzoo.build(name, dim=8)
    with pytest.raises(ValueError, match=r"expects \(B, H, W, 8\).*permute\(0, 2, 3, 1\)"):
        block(torch.zeros(1, 8, 5, 6))
    for size in (None, (5, 5)):
        with pytest.raises(ValueError, match=r"size=\(H, W\)"):
            block(torch.zeros(1, 30, 8), size=size)
    with pytest.raises(ValueError, match=r"no pixels: \(1, 0, 6, 8\)"):
        block(torch.zeros(1, 0, 6, 8))


@pytest.mark.parametrize("name", NAMES)
def test_memory_is_linear_in_the_pixels(name, device):
    block = attnzoo.build(name, dim=32).to(device)

    def peak(side):
        x = torch.randn(1, side, side, 32, device=device, requires_grad=True)
        block(x).sum().backward()
        return peak_memory(lambda: block(x).sum().backward(), device)

    assert peak(64) < 4.5 * peak(32)


@pytest.mark.parametrize("backend", attnzoo.dispatch.BACKENDS)
def test_macs_are_one_number_under_every_backend(backend):
    block = attnzoo.build("tea", dim=180)
    with attnzoo.use_backend(backend):
        assert block.macs(64, 64) == 899_481_600
        assert attnzoo.macs(block.to("meta"), torch.empty(1, 64, 64, 180, device="meta")) == (
            899_481_600
        )


@pytest.mark.parametrize("name", ["overlapping", "permuted", "anchored", "grid"])
def test_sides_need_not_be_the_multiple_that_a_block_asks_for(name, fast_path_error):
    block = perturb(attnzoo.build_at(name, 8, layer_index=3, num_heads=2))
    for size in [(1, 1), (3, 19)]:
        assert block.macs(*size) == attnzoo.macs(block, torch.zeros(1, *size, 8))
    assert fast_path_error(block, torch.randn(2, 3, 19, 8)) < 1e-4


def test_one_head_of_rectangle_takes_each_shape_shifted_and_not():
    blocks = [attnzoo.build("rectangle", 8, num_heads=1, layer_index=n) for n in range(4)]
    assert [(shape.window, shape.shift) for block in blocks for shape in block.shapes] == [
        *[((8, 32), (0, 0)), ((8, 32), (4, 16))],
        *[((32, 8), (0, 0)), ((32, 8), (16, 4))],
    ]


def _with_weights_of(source, name, **options):
    block = attnzoo.build(name, dim=source.dim, **options)
    block.load_state_dict(source.state_dict(), strict=False)
    return block


@pytest.mark.parametrize("name", ["adaptive", "tea"])
def test_a_new_block_computes_what_sliding_does(name):
    sliding, x = perturb(attnzoo.build("sliding", dim=24)), torch.randn(1, 17, 20, 24)
    torch.testing.assert_close(_with_weights_of(sliding, name)(x), sliding(x))


def test_a_window_larger_than_the_map_is_global_attention():
    sliding = perturb(attnzoo.build("sliding", dim=24, rel_pos_bias=False))
    x = torch.randn(2, 7, 9, 24)
    torch.testing.assert_close(sliding(x), _with_weights_of(sliding, "global", position="none")(x))


def test_global_is_torchs_multi_head_attention():
    block = perturb(attnzoo.build("global", dim=30, num_heads=3, position="none"))
    theirs = torch.nn.MultiheadAttention(30, 3, batch_first=True)
    theirs.in_proj_weight, theirs.in_proj_bias = block.qkv.weight, block.qkv.bias
    theirs.out_proj = block.proj
    tokens = torch.randn(2, 35, 30)
    torch.testing.assert_close(block(tokens, size=(5, 7)), theirs(tokens, tokens, tokens)[0])


@pytest.mark.parametrize(("window", "shift"), [(8, 0), (8, 4), (7, 3), (4, 1)])
def test_window_is_timms_swin_attention(window, shift):
    swin = pytest.importorskip("timm.models.swin_transformer")
    size, side = (2 * window, 3 * window), 2 * window - 1
    theirs = perturb(swin.SwinTransformerBlock(30, size, 3, window_size=window, shift_size=shift))
    state = theirs.attn.state_dict()
    state["bias"] = state.pop("relative_position_bias_table").T.reshape(3, side, side)
    block = attnzoo.build("window", dim=30, num_heads=3, window_size=window, shift=shift)
    block.load_state_dict(state)
    x = torch.randn(2, *size, 30)
    torch.testing.assert_close(block(x), theirs._attn(x))


@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")
@pytest.mark.parametrize(("window", "dilation"), [(15, 1), (5, 3)])
def test_sliding_is_nattens_neighborhood_attention(window, dilation):
    natten = pytest.importorskip("natten")
    theirs = perturb(natten.NeighborhoodAttention2D(64, 2, window, dilation=dilation))
    options = {"window_size": window, "dilation": dilation, "rel_pos_bias": False}
    block = attnzoo.build("sliding", dim=64, **options)
    block.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 17, 22, 64)
    with torch.no_grad():
        torch.testing.assert_close(block(x), theirs(x))


@pytest.mark.parametrize("name", ["window", "sliding"])
def test_forward_mode_and_torch_func_get_the_true_derivative(name):
    block = perturb(attnzoo.build(name, dim=8)).double()
    x, tangent = (torch.randn(1, 5, 6, 8, dtype=torch.float64) for _ in range(2))
    wanted = (block(x + 1e-6 * tangent) - block(x - 1e-6 * tangent)) / 2e-6
    torch.testing.assert_close(torch.func.jvp(block, (x,), (tangent,))[1], wanted)
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(block(forward_ad.make_dual(x, tangent))).tangent
    torch.testing.assert_close(found, wanted)
    compiled = torch.compile(lambda x: torch.func.jvp(block, (x,), (tangent,)), backend="eager")
    torch.testing.assert_close(compiled(x)[1], wanted)
    gradient = torch.func.grad(lambda x: block(x).sum())(x)
    torch.testing.assert_close((gradient * tangent).sum(), wanted.sum())
    with attnzoo.use_backend("cpu"), pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(block, (x,), (tangent,))


def test_second_derivatives_of_attention_point_to_the_portable_backend():
    q = torch.randn(1, 4, 4, 1, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="portable"):
        torch.autograd.grad(attnzoo.ops.sliding_attention(q, q, q).sum(), q, create_graph=True)
