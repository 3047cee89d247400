"""What blocks with q, k and v share, and the wrapper for (B, C, H, W)."""

from typing import Unpack

import pytest
import torch
from torch import nn

import attnzoo
from attnzoo import fusion
from attnzoo.symmetry import relative_error
from attnzoo.testing import perturb

DEFAULTS = {"qkv_bias": True, "qk_norm": False, "proj_drop": 0.0}
CHANGED = {"qkv_bias": False, "qk_norm": True, "proj_drop": 0.25}
WITH_QKV = [name for name in attnzoo.names() if name not in ("conv", "none")]


def test_global_with_every_option_is_timms_attention():
    layers = pytest.importorskip("timm.layers")
    theirs = perturb(layers.Attention(30, 3, norm_layer=nn.LayerNorm, **CHANGED))
    block = attnzoo.build("global", 30, num_heads=3, position="none", **CHANGED)
    block.load_state_dict(theirs.state_dict())
    tokens = torch.randn(2, 35, 30)
    torch.manual_seed(1)
    wanted = theirs(tokens)
    torch.manual_seed(1)
    torch.testing.assert_close(block(tokens, size=(5, 7)), wanted)
    torch.testing.assert_close(block.eval()(tokens, size=(5, 7)), theirs.eval()(tokens))


@pytest.mark.parametrize("name", WITH_QKV)
@torch.no_grad()
def test_each_option_acts_and_holds_under_fusion(name):
    assert attnzoo.info(name).options.keys() >= CHANGED.keys()
    block, norm = perturb(attnzoo.build(name, 12, num_heads=3, **CHANGED)), nn.LayerNorm(12)
    assert attnzoo.spec(block).items() >= CHANGED.items()
    assert not {"qkv.bias", "q.bias", "kv.bias"} & block.state_dict().keys()
    x = torch.randn(2, 5, 6, 12)
    for training in (True, False):
        torch.manual_seed(1)
        found = fusion.residual(x, norm, block.train(training), 12)
        torch.manual_seed(1)
        with attnzoo.use_backend("reference"):
            branch = block(norm(x))
        torch.testing.assert_close(found, x + branch, atol=1e-4, rtol=1e-4)
        dropped = 0.25 if training and name != "category" else 0  # it adds its dictionary's part
        assert (branch == 0).float().mean() == pytest.approx(dropped, abs=0.07)
    block.k_norm.weight.neg_()
    assert not torch.allclose(block(norm(x)), branch, atol=1e-3)


@pytest.mark.usefixtures("own_registry")
def test_a_subclass_may_hand_the_options_on_or_use_their_names():
    @attnzoo.register("mine")
    class Mine(attnzoo.QKVAttention):
        def __init__(self, dim, gain=2, **options: Unpack[attnzoo.QKVOptions]):
            super().__init__(dim, **options)
            self.qk_norm = self.q_norm = self.proj_drop = nn.Tanh()

        def attend(self, q, k, v):
            return q

    assert attnzoo.info("mine").options == {"gain": 2} | DEFAULTS
    block, x = attnzoo.build("mine", 4, qkv_bias=False), torch.randn(1, 2, 3, 4)
    torch.testing.assert_close(block(x), block.proj(x @ block.qkv.weight[:4].T))
    with pytest.raises(ValueError, match="did you mean 'qk_norm'"):
        attnzoo.build("mine", 4, qknorm=True)


@pytest.mark.parametrize("route", ["cpu", "padded"])
def test_narrow_keys_hold_under_fusion(route, request, device):
    class Narrow(attnzoo.QKVAttention):
        pads_heads = True

        def attend(self, q, k, v):
            widths.append((q.shape[4], k.shape[4], v.shape[4]))
            return attnzoo.ops.full_attention(q, k, v, scale=self.scale)

    widths, padded = [], route == "padded"
    if padded:
        request.getfixturevalue("gpu_route")
    device = device if padded else torch.device("cpu")
    block = perturb(Narrow(20, num_heads=1, qk_dim=6, qk_norm=True, qkv_bias=padded)).to(device)
    norm, x = nn.LayerNorm(20).to(device), torch.randn(1, 3, 4, 20).to(device)
    with torch.no_grad(), torch.autocast(device.type, torch.float16, padded):
        found = fusion.residual(fusion.stream(x), norm, block, 20)[..., :20]
    with attnzoo.use_backend("reference"):
        assert relative_error(found, x + block(norm(x))) < (1e-2 if padded else 1e-5)
    assert widths == [(16, 16, 32) if padded else (6, 6, 20), (6, 6, 20)]
    assert block.macs_with(3, 4, 12) == block.macs(3, 4)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_channels_first_keeps_the_memory_format(layout):
    block, x = attnzoo.build("window", 8), torch.randn(2, 8, 5, 6).to(memory_format=layout)
    y = attnzoo.ChannelsFirst(block)(x)
    assert y.stride() == x.stride()
    torch.testing.assert_close(y.permute(0, 2, 3, 1), block(x.permute(0, 2, 3, 1)))
    with pytest.raises(ValueError, match=r"expected \(B, 8, H, W\), but got \(2, 5, 6, 8\)"):
        attnzoo.ChannelsFirst(block)(x.permute(0, 2, 3, 1))


def test_the_controls_start_with_the_values_and_projection_of_attention():
    def seeded(name, **options):
        torch.manual_seed(0)
        return attnzoo.build(name, 12, **options)

    x, conv, alone = torch.randn(1, 4, 5, 12), seeded("conv"), seeded("window", window_size=1)
    nn.init.dirac_(conv.depthwise.weight, groups=12)
    for control in (seeded("none"), conv):
        torch.testing.assert_close(control(x), alone(x))
