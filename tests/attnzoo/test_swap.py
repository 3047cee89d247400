"""What `swap` carries, reports and refuses, on our restorers and on a user's own model."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import attnzoo
import restorers


def swinir(attention="window"):
    sizes = {"dim": 12, "depths": (2, 2), "num_heads": 2, "scale": 2}
    return restorers.build("swinir-light", attention=attention, **sizes)


def blocks(net):
    return [layer.attn for layer in net.layers()]


def test_a_swapped_restorer_saves_and_loads_as_it_is(tmp_path):
    net, x = swinir(), torch.rand(1, 3, 9, 11)
    old = blocks(net)
    attnzoo.swap(net, "TEA", window_size=5)
    for before, after in zip(old, blocks(net), strict=True):
        assert torch.equal(before.qkv.weight, after.qkv.weight) and after.num_heads == 2
        assert torch.equal(before.bias[:, 3:-3, 3:-3], after.bias)
    restorers.save(net, tmp_path / "net.safetensors")
    assert torch.equal(restorers.load(tmp_path / "net.safetensors")(x), net.eval()(x))


def test_topk_with_every_key_is_the_sliding_that_it_replaces(tmp_path):
    net, x = swinir({"name": "sliding", "window_size": 5}).eval(), torch.rand(1, 3, 9, 11)
    wanted = net(x)
    attnzoo.swap(net, "topk", window_size=5, top_k=25)
    torch.testing.assert_close(net(x), wanted)
    attnzoo.swap(net, "topk", top_k=3)
    restorers.save(net, tmp_path / "net.safetensors")
    assert torch.equal(restorers.load(tmp_path / "net.safetensors")(x), net(x))
    assert not torch.equal(net(x), wanted)


def test_tea_starts_as_the_sliding_that_it_replaces():
    net, x = swinir("sliding").double(), torch.rand(1, 3, 9, 11).double()
    expected = net(x)
    attnzoo.swap(net, "tea")
    torch.testing.assert_close(net(x), expected)


def test_the_same_kind_keeps_its_options_and_every_second_window_shifts():
    net = swinir({"name": "tea", "grid": 2})
    nn.init.normal_(blocks(net)[0].offsets.key)
    offsets = blocks(net)[0].offsets.key
    assert not attnzoo.swap(net, "tea", window_size=7).swapped[0].exact
    assert blocks(net)[0].grid == 2 and torch.equal(blocks(net)[0].offsets.key, offsets)
    for options, shift in [({}, 4), ({"window_size": 4}, 2), ({"rel_pos_bias": False}, 2)]:
        attnzoo.swap(net, "window", **options)
        assert [block.shift for block in blocks(net)] == [0, shift, 0, shift]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(*[st.sampled_from([1, 3, 5, 7])] * 2, *[st.integers(1, 3)] * 2)
def test_a_table_keeps_the_offsets_that_both_have(old, new, old_dilation, new_dilation):
    layer = nn.Module()
    layer.attn = attnzoo.build("sliding", 4, num_heads=2, window_size=old, dilation=old_dilation)
    before = layer.attn.bias
    attnzoo.swap(layer, "tea", window_size=new, dilation=new_dilation)
    places = {(i - old + 1) * old_dilation: i for i in range(2 * old - 1)}
    for y in range(2 * new - 1):
        for x in range(2 * new - 1):
            row, column = (places.get((i - new + 1) * new_dilation) for i in (y, x))
            if None in (row, column):
                assert (layer.attn.bias[:, y, x] < before.amin((1, 2)) - 5).all()
            else:
                assert torch.equal(layer.attn.bias[:, y, x], before[:, row, column])


def test_a_wider_window_starts_out_with_nearly_the_same_result():
    layer, x = nn.Module(), torch.randn(1, 20, 20, 8)
    layer.attn = attnzoo.build("sliding", 8, window_size=3)
    with torch.no_grad():
        layer.attn.bias[:, [0, 4]] = layer.attn.bias[:, :, [0, 4]] = -20  # only borders reach them
    expected = layer.attn(x)
    attnzoo.swap(layer, "sliding", window_size=15)
    torch.testing.assert_close(layer.attn(x), expected)


def test_it_takes_dtype_device_mode_and_frozen_weights_from_the_host():
    net = swinir().to("meta", torch.bfloat16).eval()
    blocks(net)[0].qkv.requires_grad_(False)
    with torch.no_grad():
        attnzoo.swap(net, "tea")
    assert {(x.device.type, x.dtype) for x in net.parameters()} == {("meta", torch.bfloat16)}
    assert not any(module.training for module in net.modules())
    frozen = [name for name, x in net.named_parameters() if not x.requires_grad]
    assert frozen == ["groups.0.layers.0.attn.qkv.weight", "groups.0.layers.0.attn.qkv.bias"]


def test_the_report_accounts_for_every_weight():
    net = swinir()
    report = attnzoo.swap(net, "tea", layers="groups.0")
    assert str(report) == (
        "Swapped 2 of 4 attention layers to tea\n"
        "groups.0.layers.0 and groups.0.layers.1: changed\n"
        "  carried bias (over the offsets that both have)\n"
        "  carried qkv.weight, qkv.bias, proj.weight, proj.bias\n"
        "  new     alpha, offsets.key, offsets.value (the host has none)\n"
        "groups.1.layers.0 and groups.1.layers.1: skipped\n"
        "  not chosen"
    )
    layer = attnzoo.swap(net, "channel").swapped[0]
    assert not layer.carried and layer.new.keys() == blocks(net)[0].state_dict().keys()
    assert "between channels" in layer.new["qkv.weight"] and "alpha" in layer.dropped
    assert "bias" in attnzoo.swap(swinir(), "sliding", num_heads=3).swapped[0].new


@pytest.mark.parametrize(
    ("layers", "swapped"),
    [
        ("*.layers.1", [1, 3]),
        (["groups.0.layers.0", "groups.1"], [0, 2, 3]),
        (lambda name: name.endswith("1.layers.0"), [2]),
    ],
)
def test_choosing_layers(layers, swapped):
    net, fresh = swinir(), swinir()
    report = attnzoo.swap(torch.compile(net, backend="eager"), "sliding", layers=layers)
    kinds = [spec["name"] for spec in net.config["attention"]]
    assert [i for i, kind in enumerate(kinds) if kind == "sliding"] == swapped
    attnzoo.swap(fresh, **report.spec)
    assert fresh.config == net.config


class Shrinks(nn.Module):
    def __init__(self, dim):
        super().__init__()

    def forward(self, x):
        return x[:, 1:]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("slidng", {}, "did you mean 'sliding'"),
        ("tea", {"windowsize": 3}, "did you mean 'window_size'"),
        ("tea", {"window_size": 8}, "odd size"),
        ("tea", {"layers": ["encoders.0", "encoder.1.0"]}, "did you mean 'encoders.1.0'"),
        ("tea", {"layers": []}, "chooses none"),
        ("tea", {"num_heads": 16, "layers": ["encoders.1", "last"]}, "unknown layer"),
        ("tea", {"num_heads": 16, "layers": ["encoders.2", "decoders.0"]}, "for decoders.0.0"),
        ("shrinks", {}, "must keep the shape"),
    ],
)
def test_an_error_changes_nothing(own_registry, name, options, message):
    attnzoo.register("shrinks")(Shrinks)
    net = restorers.build("restormer", dim=4, depths=(1, 1, 1), num_heads=(1, 2, 4))
    before = list(net.modules())
    with pytest.raises(ValueError, match=message):
        attnzoo.swap(net, name, **options)
    assert list(net.modules()) == before


def test_with_nothing_to_swap_it_says_what_it_looked_for():
    with pytest.raises(ValueError, match=r"(?s)in Conv2d.*relative_position_bias_table.*adapters"):
        attnzoo.swap(nn.Conv2d(3, 3, 1), "tea")
    with pytest.raises(TypeError, match="not a dict"):
        attnzoo.swap({}, "tea")


def test_a_spec_that_is_not_unpacked_is_named():
    with pytest.raises(TypeError, match=r"\*\*spec"):
        attnzoo.swap(swinir(), {"name": "tea"})


def test_a_users_block_gets_its_place_and_the_projections(own_registry):
    @attnzoo.register("mine")
    class Mine(nn.Module):
        def __init__(self, dim, level, layer_index):
            super().__init__()
            self.where, self.proj = (level, layer_index), nn.Linear(dim, dim)
            self.alpha = nn.Parameter(torch.zeros(2))

        def forward(self, x):
            return self.proj(x)

    sizes = {"dim": 4, "depths": (1, 2), "num_heads": (1, 2), "refinement_depth": 1}
    net = restorers.build("teaformer-unet", **sizes)
    layer = attnzoo.swap(net, "mine").swapped[0]
    assert [block.where for block in blocks(net)] == [(0, 0), (1, 0), (1, 1), (0, 0), (0, 0)]
    assert list(layer.carried) == ["proj.weight", "proj.bias"] and list(layer.new) == ["alpha"]


def test_a_users_adapter():
    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, x):
            if isinstance(self.mix, attnzoo.Attention):
                return self.mix(x)
            return self.mix(*[x.flatten(1, 2)] * 3)[0].view_as(x)

    class MixerAdapter(attnzoo.Adapter):
        @staticmethod
        def matches(layer):
            return isinstance(layer, Mixer)

        def read(self):
            mix = self.layer.mix
            weights = {"qkv.weight": mix.in_proj_weight, "proj.weight": mix.out_proj.weight}
            return attnzoo.HostAttention(8, 2, "global", weights, {"position": "none"})

        def install(self, block, exact):
            self.layer.mix = block

    net, x = nn.Sequential(Mixer(), Mixer()), torch.randn(1, 3, 5, 8)
    original = copy.deepcopy(net)
    assert len(attnzoo.swap(net, "global", adapters=[MixerAdapter]).swapped) == 2
    torch.testing.assert_close(net(x), original(x))
