"""`swap` on other authors' models, as their packages ship them."""

import copy
import io
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import attnzoo
from attnzoo.fusion import has_hooks
from tests.attnzoo.host_models import HOSTS, host, image, timm
from tests.attnzoo.test_accelerate import attention_calls


@pytest.mark.parametrize("name", ["SwinIR", "HAT", "Swin2SR", "SRFormer", "Restormer", "timm"])
def test_the_hosts_own_kind_keeps_the_result_and_the_weights(name):
    original, x = host(name), image(name)
    net, kind = copy.deepcopy(original), "channel" if name == "Restormer" else "window"
    weights = dict(net.named_parameters())
    for _ in range(2):
        report = attnzoo.swap(net, kind)
        assert not report.skipped and all(layer.exact for layer in report.swapped)
    with attnzoo.record_backends() as used:
        torch.testing.assert_close(net(x), original(x), atol=1e-10, rtol=0)
    assert used or name == "Restormer"
    assert all(x is weights[name] for name, x in net.named_parameters())
    original.load_state_dict(net.state_dict())


@pytest.mark.parametrize("name", ["SwinIR", "HAT", "Restormer", "timm"])
def test_weights_that_an_exact_swap_renamed_in_release_0_2_1_load(name):
    """The file has one attention of each host, before and after that release swapped it."""
    file = load_file(Path(__file__).with_name("swapped-0.2.1.safetensors"))
    before, after = (
        {key.removeprefix(start): x for key, x in file.items() if key.startswith(start)}
        for start in (f"{name}/before/", f"{name}/after/")
    )
    net = host(name, **{"window_size": (3, 4)} if name == "timm" else {}).float()
    report = attnzoo.swap(net, "channel" if name == "Restormer" else "window")
    path = report.swapped[1].name
    rest = {key: x for key, x in net.state_dict().items() if not key.startswith(f"{path}.attn")}
    net.load_state_dict(rest | {f"{path}.attn.{key}": x for key, x in after.items()})
    loaded = dict(net.get_submodule(path).attn.named_parameters())
    torch.testing.assert_close(loaded, before, atol=0, rtol=0)


@pytest.mark.parametrize("trained", [False, True])
def test_the_qkv_bias_that_release_0_2_1_gave_a_host_without_one_is_kept_if_trained(trained):
    layer = host("SwinIR", qkv_bias=False).layers[0].residual_group.blocks[0]
    block = attnzoo.build("window", 12, num_heads=2, window_size=4)
    nn.init.constant_(block.qkv.bias, trained)
    attnzoo.swap(layer, "window")
    rest = {key: x for key, x in layer.state_dict().items() if not key.startswith("attn")}
    layer.load_state_dict(rest | block.state_dict(prefix="attn.block."))
    assert layer.attn.qkv.bias.eq(1).all() if trained else layer.attn.qkv.bias is None


@pytest.mark.parametrize("name", ["SwinIR", "HAT", "Uformer", "SCUNet"])
def test_swaps_follow_each_other_and_accelerate(name):
    direct, x = host(name), image(name)
    net = copy.deepcopy(direct)
    attnzoo.accelerate(net)
    attnzoo.swap(net, "sliding", window_size=3)
    for model in (net, direct):
        attnzoo.swap(model, "sliding", window_size=3)
    attnzoo.accelerate(net)
    assert net.state_dict().keys() == direct.state_dict().keys()
    torch.testing.assert_close(net(x), direct(x))


def test_a_swap_on_the_meta_device_is_tried_once_it_has_weights():
    original, x = host("SwinIR"), image("SwinIR")
    original.layers[0].residual_group.blocks[0].attn.softmax = nn.ReLU()
    net = copy.deepcopy(original).to("meta")
    report = attnzoo.swap(net, "window")
    assert [layer.exact for layer in report.swapped] == [True, True]
    layer = net.layers[0].residual_group.blocks[0]
    assert layer(torch.empty(1, 16, 12, device="meta").double(), (4, 4)).is_meta
    net.load_state_dict(original.state_dict(), assign=True)
    with pytest.warns(UserWarning, match="runs its own code: it gave another result"):
        torch.testing.assert_close(net(x), original(x))
    assert attention_calls(net, x) == 1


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


def test_a_swap_that_changes_nothing_warns():
    net = host("SwinIR", depths=[1])
    net.layers[0].residual_group.blocks[0].attn.softmax = nn.ReLU()
    with pytest.warns(UserWarning, match="(?s)unchanged.*another result"):
        assert not attnzoo.swap(net, "window").swapped


@pytest.mark.parametrize(
    ("name", "block"), [("SwinIR", "tea"), *((name, "sliding") for name in HOSTS)]
)
def test_every_host_trains_copies_and_reloads(name, block):
    net, x = host(name).float().train(), image(name).float()
    shape = net(x).shape
    report = attnzoo.swap(net, block, window_size=5)
    assert len(report.skipped) == HOSTS[name].never_swapped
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


def test_parts_that_no_block_has_are_reported():
    net = host("SwinIR", depths=[4])
    _, second, third, _ = net.layers[0].residual_group.blocks
    second.attn.gate = nn.Linear(12, 12)
    third.attn.attn_drop.p = 0.1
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


@pytest.mark.parametrize(
    ("name", "block", "layers"), [("SRFormer", "permuted", None), ("HAT", "overlapping", "*_attn")]
)
def test_the_block_from_a_hosts_paper_takes_all_of_its_weights(name, block, layers):
    net, x = host(name, qk_scale=0.3), image(name)
    expected = net(x)
    assert all(layer.exact for layer in attnzoo.swap(net, block, layers=layers).swapped)
    # An option that differs puts the block itself in.
    report = attnzoo.swap(net.eval(), block, layers=layers, proj_drop=0.1)
    assert not any(layer.exact or layer.new or layer.dropped for layer in report.swapped)
    torch.testing.assert_close(net(x), expected)


@pytest.mark.parametrize(("name", "taken"), [("DAT", "rectangle"), ("HAT", "overlapping")])
def test_a_users_block_is_not_the_hosts_kind_for_having_its_name(name, taken, own_registry):
    @attnzoo.register(taken)
    class Mine(attnzoo.QKVAttention):
        def attend(self, q, k, v):
            return v

    assert not any(layer.exact for layer in attnzoo.swap(host(name), taken).swapped)
    assert any(layer.exact for layer in attnzoo.swap(host(name), f"attnzoo.{taken}").swapped)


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
    attnzoo.swap(net, "sliding")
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
    assert "qkv.lora" in attnzoo.swap(net, "sliding").swapped[0].dropped


def test_a_host_that_keeps_a_result_on_a_module_is_swapped():
    net = host("SwinIR")
    attention = net.layers[0].residual_group.blocks[0].attn
    attention.last_map = attention.relative_position_bias_table.softmax(0)
    assert not attnzoo.swap(net, "window").skipped
