"""What is peculiar to DAT, RGT, CRAFT, Omni-SR, GRL and ATD, against their own code."""

import copy

import pytest
import torch
from torch import nn

import attnzoo
from attnzoo.backends.cpu.backend import CPU
from attnzoo.hosts.families import omni, rectangles
from attnzoo.symmetry import relative_error
from tests.attnzoo.host_models import host, image
from tests.attnzoo.test_accelerate import pair, results
from tests.attnzoo.test_cpu_operators import assert_matches, in_float64, weights

NAMES = ["DAT", "RGT", "CRAFT", "OmniSR", "GRL", "ATD"]
TWO_GROUPS = {"depth": [1, 2], "num_heads": [2, 4]}  # the second starts with a shifted layer
# GRL makes coordinates in float32 for any size but its `img_size`, so those agree here.
STRIPES = {"stripe_size": [4, None], "local_connection": False}
SMALL = {"img_size": (8, 16)}
VARIANTS = [
    ("DAT", TWO_GROUPS | {"qkv_bias": False, "qk_scale": 0.2, "split_size": [8, 2]}, (9, 3)),
    ("DAT", {"act_layer": nn.ReLU}, (8, 8)),  # the size for which it keeps its masks
    ("RGT", {"depth": [2], "embed_dim": 32, "c_ratio": 0.25}, (16, 67)),
    ("CRAFT", {"split_size_0": 4, "split_size_1": 1, "qk_scale": 0.2}, None),
    ("OmniSR", {"pe": False, "block_num": 2, "res_num": 2, "window_size": 6}, (13, 20)),
    ("GRL", STRIPES | {"stripe_groups": [None, 1], "img_size": 8}, (8, 8)),
    ("GRL", STRIPES | {"stripe_groups": [None, 2], "img_size": 16}, (16, 16)),
    ("GRL", SMALL | {"qkv_proj_type": "separable_conv", "anchor_proj_type": "conv2d"}, (5, 9)),
    ("GRL", SMALL | {"anchor_window_down_factor": 1, "init_method": "r"}, (5, 9)),
    ("ATD", {"category_size": 256, "qkv_bias": False, "convffn_kernel_size": 7}, (7, 10)),
    ("ATD", {"category_size": 37, "num_tokens": 2}, None),  # nearly all that is sorted ties
]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(("name", "options", "size"), VARIANTS)
def test_a_hosts_options_in_both_modes(name, options, size):
    (original, net), x = pair(name, **options), image(name, size)
    for training in (False, True):
        found, expected = results(net.train(training), x), results(original.train(training), x)
        assert max(map(relative_error, found, expected)) < 1e-6


def test_dats_batch_norms_keep_and_use_their_statistics():
    original, net = (net.float().train() for net in pair("DAT"))
    for x in (image("DAT", (5, 9), batch=3).float() for _ in range(2)):
        for model in (original, net):
            torch.manual_seed(1)
            model(x)
    torch.testing.assert_close(net.state_dict(), original.state_dict(), atol=1e-5, rtol=1e-5)
    assert net.layers[0].blocks[1].attn.dwconv[1].num_batches_tracked == 2
    assert max(map(relative_error, results(net.eval(), x), results(original.eval(), x))) < 1e-5


def test_a_copy_of_craft_that_masks_its_shifted_windows_keeps_its_result():
    layers = [net.layers[0].residual_group.srwa_blocks[1] for net in pair("CRAFT")]
    net, x = host("CRAFT"), torch.randn(1, 64, 96).double()
    params = {f"biases_{axis}": getattr(net, f"biases_{axis}") for axis in "hv"}
    params |= {f"rpi_sa_{axis}": getattr(net, f"relative_position_index_{axis}") for axis in "hv"}
    masks = host("DAT").layers[0].blocks[2].attn.calculate_mask(8, 8)
    expected, found = (layer(x, (8, 8), params, masks) for layer in layers)
    torch.testing.assert_close(found, expected)
    assert relative_error(layers[1](x, (8, 8), params, (None, None)), expected) > 1e-3


def test_grl_runs_its_own_code_on_stripes_whose_shift_splits_an_anchor():
    original, net = (
        net.float() for net in pair("GRL", **STRIPES, stripe_groups=[None, 2], img_size=8)
    )
    x = image("GRL", (12, 12)).float()
    torch.testing.assert_close(net(x), original(x))


@pytest.mark.parametrize("name", NAMES)
def test_half_precision_is_as_near_as_the_hosts_own(name):
    # With one entry, no rounding changes ATD's categories.
    original, net = pair(name, **{"num_tokens": 1} if name == "ATD" else {})
    x = image(name, batch=1)
    with torch.no_grad():
        exact = original(x)
        with torch.autocast("cpu"):
            ours, theirs = (model.float()(x.float()) for model in (net, original))
    assert ours.dtype == theirs.dtype
    assert relative_error(ours, exact) < 2 * relative_error(theirs, exact)


@pytest.mark.parametrize("name", ["DAT", "OmniSR"])
def test_it_compiles_whole(name):
    (original, net), x = (net.float() for net in pair(name)), image(name).float()
    with torch.no_grad():
        compiled = torch.compile(net, fullgraph=True, backend="eager")
        assert relative_error(compiled(x), original(x)) < 1e-5


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("DAT", "rectangle"),
        ("DAT", "window"),
        ("CRAFT", "rectangle"),
        ("OmniSR", "window"),
        ("GRL", "anchored"),
    ],
)
def test_a_swap_to_the_hosts_own_kind_is_exact(name, kind):
    net, x = host(name), image(name, batch=1)
    expected, names = net(x), list(net.state_dict())
    swapped = attnzoo.swap(net, kind).swapped
    assert swapped and all(layer.exact for layer in swapped) and list(net.state_dict()) == names
    torch.testing.assert_close(net(x), expected)


def test_an_exact_swap_takes_nothing_from_an_accelerated_omni_sr():
    net, x, calls = pair("OmniSR")[1], image("OmniSR"), []
    for _ in range(2):
        with attnzoo.explain_backends() as choices:
            net(x)
        calls.append([choice.operator for choice in choices])
        attnzoo.swap(net, "window")
    assert calls[0] == calls[1] and "windowed_channel_attention" in calls[1]


@pytest.mark.parametrize(("name", "layers"), [("ATD", None), ("OmniSR", "*.layer.2")])
def test_the_window_block_takes_all_of_a_window_layers_weights(name, layers):
    net, x = host(name), image(name)
    expected = net(x)
    attnzoo.accelerate(net)
    # An option that differs puts the block itself in.
    report = attnzoo.swap(net, "window", layers=layers, proj_drop=0.1)
    assert not any(layer.exact or layer.dropped for layer in report.swapped)
    torch.testing.assert_close(net(x), expected)


def test_a_block_in_omni_srs_grid_layer_sees_the_map_in_order():
    net, x = host("OmniSR", pe=False), image("OmniSR")
    expected = net(x)
    attnzoo.swap(net, "grid", layers="*.layer.8", window_size=4, rel_pos_bias=False)
    torch.testing.assert_close(net(x), expected)


def test_each_of_grls_heads_keeps_its_projections():
    net, x = host("GRL"), torch.randn(20).double()
    layer = net.layers[0].blocks[0]
    windows, stripes = layer.attn.qkv.body(x).view(2, 3, 10)
    attnzoo.swap(net, "sliding")
    torch.testing.assert_close(
        layer.attn.block.qkv(x).view(3, 20), torch.cat([windows, stripes], 1)
    )


@pytest.mark.parametrize("normalised", [True, False])
@pytest.mark.parametrize(
    ("shape", "hidden"), [((1, 1, 1, 3), 5), ((2, 35, 49, 20), 33), ((1, 9, 93, 70), 16)]
)
@torch.no_grad()
def test_the_cpus_spatial_gate(shape, hidden, normalised):
    norm = weights(nn.LayerNorm(shape[3])) if normalised else None
    fc1 = tuple(weights(nn.Linear(shape[3], hidden, normalised)) for _ in range(2))
    gate = nn.LayerNorm(hidden), nn.Conv2d(hidden, hidden, 3, 1, 1, groups=hidden)
    args = torch.randn(shape), norm, fc1, *map(weights, (*gate, nn.Linear(hidden, shape[3])))
    kernel, threads = CPU.kernels["spatial_gate_mlp"], torch.get_num_threads()
    assert kernel.why_not(*args) is None
    found = kernel.run(*args)
    assert_matches([found], [rectangles.spatial_gate_mlp(*in_float64(args))])
    try:
        torch.set_num_threads(threads + 3)
        assert torch.equal(kernel.run(*args), found)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("across_windows", [False, True])
@pytest.mark.parametrize(
    ("shape", "window"),
    [((2, 8, 12, 3, 4, 16), 4), ((1, 4, 200, 3, 2, 19), 2), ((1, 3, 3, 3, 1, 1), 3)],
)
@torch.no_grad()
def test_the_cpus_windowed_channel_attention(shape, window, across_windows):
    packed = torch.randn(shape)
    packed[0, :window, :window] = 0
    args = packed, 5 * torch.randn(shape[4]), window, across_windows
    kernel = CPU.kernels["windowed_channel_attention"]
    assert kernel.why_not(*args) is None
    assert_matches([kernel.run(*args)], [omni.windowed_channel_attention(*in_float64(args))])


def test_the_gpus_kernels_take_dats_padded_heads(device):
    """Without a GPU they are interpreted."""
    pytest.importorskip("triton")
    original = host("DAT", embed_dim=40, depth=[1, 1], num_heads=[2, 2]).layers[1].blocks[0]
    layer, x = copy.deepcopy(original.to(device)).float(), torch.randn(1, 15, 40, device=device)
    assert attnzoo.accelerate(layer).accelerated
    mixed = torch.autocast(device.type, torch.float16)
    with attnzoo.use_backend("triton"), attnzoo.record_backends() as used, mixed:
        found = layer(x, (3, 5))
    assert (used, found.dtype) == ({"triton"}, torch.float32)
    assert relative_error(found, original(x.double(), (3, 5))) < 3e-3
