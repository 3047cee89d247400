"""`swap` on other authors' models, as their packages ship them."""

import copy
import io
import json
from importlib import import_module

import pytest
import torch
from torch import nn

import attnzoo
from attnzoo.fusion import has_hooks

pytest.importorskip("spandrel_extra_arches")
timm = pytest.importorskip("timm")

SWIN = {"img_size": 16, "embed_dim": 12, "depths": [2], "num_heads": [2], "window_size": 4}
SIZES = {
    "SwinIR": SWIN,
    "HAT": SWIN | {"squeeze_factor": 4, "upscale": 2},
    "DRCT": SWIN | {"gc": 4, "upscale": 2, "upsampler": "pixelshuffle"},
    "Swin2SR": SWIN | {"upscale": 1},
    "DAT": {"img_size": 16, "embed_dim": 128, "depth": [4], "num_heads": [2]},
    "SRFormer": SWIN,
    "Restormer": {"dim": 8, "num_blocks": [1] * 4, "num_refinement_blocks": 1},
    "timm": {"embed_dim": 8, "depths": (2, 2), "num_heads": (1, 2), "window_size": 4},
}


def host(name, **options):
    """In float64, with every weight moved far enough for the attention to matter."""
    options = SIZES[name] | options
    if name == "timm":
        net = timm.models.SwinTransformer(**{"img_size": (20, 28), "patch_size": 2} | options)
    else:
        package = "spandrel_extra_arches" if name in ("SRFormer", "Restormer") else "spandrel"
        net = getattr(import_module(f"{package}.architectures.{name}"), name)(**options)
    with torch.no_grad():
        for parameter in net.double().parameters():
            parameter += torch.randn_like(parameter) * min(parameter[0].numel() ** -0.5, 0.3)
    return net.eval()


def image(name, size=None):
    size = size or {"timm": (20, 28), "Restormer": (16, 24), "DRCT": (12, 20)}.get(name, (13, 18))
    return torch.rand(2, 3, *size, dtype=torch.float64)


def own_kind(name):
    return "channel" if name == "Restormer" else "window"


@pytest.mark.parametrize(
    ("name", "options", "size"),
    [
        ("SwinIR", {}, None),
        ("SwinIR", {"img_size": 14, "window_size": 7, "qkv_bias": False, "qk_scale": 0.2}, (7, 21)),
        ("SwinIR", {"img_size": 4}, None),  # too small a training size turns the shift off
        ("SwinIR", {"start_unshuffle": 2, "upsampler": "pixelshuffle"}, (16, 32)),
        ("HAT", {}, None),
        ("DRCT", {}, None),
        ("Restormer", {}, None),
        ("Restormer", {"bias": True, "LayerNorm_type": "BiasFree"}, None),
        ("timm", {"img_size": (32, 48)}, (32, 48)),
        ("timm", {}, None),  # padded after the roll
        ("timm", {"img_size": (12, 44)}, (12, 44)),  # a rectangle, shifted along one axis
        ("timm", {"strict_img_size": False}, (36, 12)),
        ("timm", {"window_size": (3, 5), "always_partition": True}, None),
    ],
)
def test_the_hosts_own_kind_gives_the_same_result_and_gradient(name, options, size):
    original, x = host(name, **options), image(name, size).requires_grad_()
    net = copy.deepcopy(original)
    report = attnzoo.swap(net, own_kind(name))
    assert report.swapped and all(layer.exact for layer in report.swapped)
    assert [path.rpartition(".")[2] for path in report.skipped] == ["overlap_attn"] * (
        name == "HAT"
    )
    expected, result = original(x), net(x)
    torch.testing.assert_close(result, expected, atol=1e-10, rtol=0)
    gradients = [torch.autograd.grad(y.square().mean(), x)[0] for y in (result, expected)]
    torch.testing.assert_close(*gradients, atol=1e-10, rtol=1e-9)
    # Once more, now that the layers hold our blocks.
    attnzoo.swap(net, own_kind(name))
    torch.testing.assert_close(net(x), expected, atol=1e-10, rtol=0)


def test_pretrained_swin_keeps_its_logits():
    try:
        net = timm.create_model("swin_tiny_patch4_window7_224.ms_in1k", pretrained=True).eval()
    except Exception as error:
        pytest.skip(f"the weights can't be downloaded: {type(error).__name__}")
    x = torch.randn(1, 3, 224, 224)
    with torch.no_grad():
        expected = net(x)
        assert len(attnzoo.swap(net, "window").swapped) == 12
        torch.testing.assert_close(net(x), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "reason"), [("Swin2SR", "cosine"), ("DAT", "rectangular"), ("SRFormer", "permuted")]
)
def test_layers_with_no_exact_equal_are_left_alone_and_reported(name, reason):
    net, x = host(name), image(name)
    expected = net(x)
    with pytest.warns(UserWarning, match=f"(?s)unchanged.*{reason}"):
        report = attnzoo.swap(net, "window")
    assert not report.swapped and reason in str(report)
    assert torch.equal(net(x), expected)
    assert attnzoo.swap(net, "window", window_size=6).swapped


@pytest.mark.parametrize("block", ["sliding", "tea"])
@pytest.mark.parametrize("name", SIZES)
def test_every_host_trains_copies_and_reloads(name, block):
    net, x = host(name).float().train(), image(name).float()
    shape = net(x).shape
    report = attnzoo.swap(net, block, window_size=5)
    assert len(report.skipped) == 2 * (name == "DAT")
    blocks = [module for module in net.modules() if isinstance(module, attnzoo.Attention)]
    assert len(blocks) == len(report.swapped)
    for module in net.modules():
        if type(module).__name__ == "DropPath":
            module.eval()
    y = net(x)
    y.square().mean().backward()
    assert y.shape == shape
    for weight in nn.ModuleList(blocks).parameters():
        assert weight.grad.isfinite().all() and weight.grad.any()

    fresh, file = host(name).float(), io.BytesIO()
    attnzoo.swap(fresh, **json.loads(json.dumps(report.spec)))
    fresh.load_state_dict(net.eval().state_dict())
    torch.save(net, file)
    file.seek(0)
    expected, copies = net(x), [fresh, copy.deepcopy(net), torch.load(file, weights_only=False)]
    nn.init.zeros_(blocks[0].proj.weight)
    assert all(torch.equal(other(x), expected) for other in copies)
    assert not torch.equal(net(x), expected)


@pytest.mark.parametrize("name", ["SwinIR", "HAT", "timm", "Restormer"])
def test_a_swapped_model_compiles_whole(name):
    net, x = host(name).float(), image(name).float()
    attnzoo.swap(net, "sliding", window_size=5)
    compiled = torch.compile(net, fullgraph=True, backend="eager")
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), net(x), atol=1e-4, rtol=1e-4)


def test_inference_mode_freezes_nothing_and_stops_nothing():
    net, x = host("Swin2SR"), image("Swin2SR")
    with torch.inference_mode():
        made_there = copy.deepcopy(net)
        attnzoo.swap(net, "sliding")
    attnzoo.swap(made_there, "sliding")
    net(x).mean().backward()
    assert all(parameter.grad is not None for parameter in net.parameters())
    with torch.inference_mode():
        assert torch.equal(made_there(x), net(x))


def test_swinir_gets_no_hooks_which_would_cost_it_its_cuda_graph():
    net = host("SwinIR")
    attnzoo.swap(net, "window")
    assert not any(map(has_hooks, net.modules()))


def test_a_copy_that_computes_something_else_is_noticed():
    net = host("SwinIR", depths=[4])
    first, second, third, _ = net.layers[0].residual_group.blocks
    first.attn.softmax = nn.ReLU()
    second.attn.gate = nn.Linear(12, 12)
    third.attn.attn_drop.p = 0.1
    reasons = list(attnzoo.swap(net, "window").skipped.values())
    assert len(reasons) == 3
    assert "another result" in reasons[0] and "gate" in reasons[1] and "attn_drop" in reasons[2]
    dropped = [list(layer.dropped) for layer in attnzoo.swap(net, "sliding").swapped]
    assert dropped == [[], ["gate"], ["attn_drop"], []]


def test_hats_overlapping_table_keeps_its_offsets():
    net = host("HAT")
    layer = net.layers[0].residual_group.overlap_attn
    seen = layer.relative_position_bias_table[net.relative_position_index_OCA].view(4, 4, 6, 6, 2)
    attnzoo.swap(net, "sliding", window_size=5)
    query, key = torch.arange(4), torch.arange(6) - 1
    index = query[:, None] - key + 4
    carried = layer.attn.bias[:, index[:, None, :, None], index[None, :, None, :]]
    assert torch.equal(carried.permute(1, 2, 3, 4, 0), seen)


def test_dats_rectangles_each_fill_their_heads_table():
    net = host("DAT")
    layer = net.layers[0].blocks[0]
    wide, tall = (half.pos(half.rpe_biases) for half in layer.attn.attns)
    attnzoo.swap(net, "window", window_size=4)
    table = layer.attn.block.bias
    assert torch.equal(table[0, 2:5], wide.view(3, 7))
    assert torch.equal(table[1, :, 2:5], tall.view(7, 3))
    assert table[0, :2].max() < wide.min() - 5


def test_srformers_weights_mean_the_same_on_a_map_of_flat_squares():
    net = host("SRFormer")
    layer = net.layers[0].residual_group.blocks[0]
    nn.init.zeros_(layer.attn.relative_position_bias_table)
    x = torch.randn(1, 2, 2, 12).double().repeat_interleave(2, 1).repeat_interleave(2, 2)
    expected = layer.attn(x.flatten(1, 2))
    attnzoo.swap(net, "global", position="none")
    torch.testing.assert_close(layer.attn.block(x).flatten(1, 2), expected)


def test_swin2srs_table_and_values_mean_the_same():
    net = host("Swin2SR")
    layer = net.layers[0].residual_group.blocks[0]
    nn.init.zeros_(layer.attn.qkv.weight[12:24])  # without keys, cosines and products agree
    x = torch.randn(1, 4, 4, 12).double()
    expected = layer.attn(x.flatten(1, 2))
    attnzoo.swap(net, "sliding", window_size=5)
    torch.testing.assert_close(layer.attn.block(x).flatten(1, 2), expected)


def test_timm_must_be_resized_first():
    net = host("timm")
    attnzoo.swap(net, "window")
    with pytest.raises(RuntimeError, match="set_input_size before"):
        net.set_input_size((64, 64))


def test_a_copy_that_shifts_without_a_mask_is_left_alone():
    net = host("SwinIR")
    shifted = net.layers[0].residual_group.blocks[1]
    shifted.calculate_mask = lambda size: torch.zeros(size[0] * size[1] // 16, 16, 16)
    shifted.attn_mask = None
    report = attnzoo.swap(net, "window")
    assert list(report.skipped) == ["layers.0.residual_group.blocks.1"]
    assert len(report.swapped) == 1


def test_parameters_added_to_a_projection_are_never_lost_silently():
    net = host("SwinIR")
    net.layers[0].residual_group.blocks[0].attn.qkv.lora = nn.Parameter(torch.zeros(2, 12))
    (reason,) = attnzoo.swap(net, "window").skipped.values()
    assert "qkv.lora" in reason
    assert "qkv.lora" in attnzoo.swap(net, "sliding").swapped[0].dropped


def test_a_host_that_keeps_a_result_on_a_module_is_swapped():
    net = host("SwinIR")
    attention = net.layers[0].residual_group.blocks[0].attn
    attention.last_map = attention.relative_position_bias_table.softmax(0)
    assert not attnzoo.swap(net, "window").skipped
