"""A fusion gives its module's formula, for our modules and other people's, or stands aside."""

import copy

import pytest
import torch
from torch import nn

import attnzoo
from attnzoo import fusion
from attnzoo.dispatch.fusable import FUSIONS
from attnzoo.dispatch.registry import OPERATORS
from attnzoo.testing import perturb

NO_OPERATOR = ("none", "conv")


def operators_of(call):
    with attnzoo.explain_backends() as choices:
        result = call()
    return result, [choice.operator for choice in choices]


@pytest.fixture
def timm_layer(monkeypatch):
    """timm's norm and feed-forward, made known in one entry each."""
    layers = pytest.importorskip("timm.layers")
    monkeypatch.setitem(fusion.READERS, layers.LayerNorm, fusion.READERS[nn.LayerNorm])
    fusion.register(layers.Mlp.forward, lambda mlp, x, norm: fusion.mlp(x, norm, mlp.fc1, mlp.fc2))
    yield perturb(layers.LayerNorm(20)), perturb(layers.Mlp(20, 50))
    del FUSIONS[layers.Mlp.forward]


@torch.no_grad()
def test_other_peoples_norms_and_feed_forwards_fuse(timm_layer):
    (norm, mlp), x = timm_layer, torch.randn(2, 5, 7, 20)
    for change in (lambda: None, lambda: mlp.fc1.weight.mul_(3)):
        change()
        found, ran = operators_of(lambda: fusion.residual(x, norm, mlp, 20))
        torch.testing.assert_close(found, x + mlp(norm(x)))
        assert ran == ["mlp"]


@pytest.mark.parametrize("part", ["norm", "mlp", "mlp.fc2"])
@torch.no_grad()
def test_a_hook_on_any_part_is_called(part, timm_layer):
    (norm, mlp), x = timm_layer, torch.randn(2, 5, 7, 20)
    hooked = nn.ModuleDict({"norm": norm, "mlp": mlp}).get_submodule(part)
    hooked.register_forward_hook(lambda module, args, y: y + 1)
    assert torch.equal(fusion.residual(x, norm, mlp, 20), x + mlp(norm(x)))


@pytest.mark.parametrize(
    "options",
    [{}, {"padding_mode": "reflect"}, {"dilation": 2, "padding": 2}, {"groups": 2}, {"stride": 2}],
    ids=str,
)
def test_any_convolution_is_applied_as_it_is(options):
    conv, x = nn.Conv2d(4, 8, 3, **{"padding": 1} | options), torch.randn(2, 4, 5, 7)
    found = fusion.convolve(x.permute(0, 2, 3, 1), conv, shuffle=2).permute(0, 3, 1, 2)
    torch.testing.assert_close(found, nn.PixelShuffle(2)(conv(x)))


@pytest.mark.parametrize("name", attnzoo.names())
def test_a_wrapped_projection_is_called_and_attention_keeps_its_kernel(name):
    class Adapted(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    block, x = perturb(attnzoo.build(name, 8)), torch.randn(1, 5, 6, 8)
    doubled = copy.deepcopy(block)
    doubled.proj.load_state_dict({key: 2 * each for key, each in block.proj.state_dict().items()})
    wanted = doubled(x)
    block.proj.__class__ = Adapted
    with attnzoo.record_backends() as used:
        torch.testing.assert_close(block(x), wanted)
    assert used == (set() if name in NO_OPERATOR else {"cpu"})


@pytest.mark.parametrize("name", attnzoo.names())
def test_the_reference_runs_the_formula_alone(name):
    with attnzoo.use_backend("reference"):
        _, ran = operators_of(lambda: attnzoo.build(name, 8)(torch.randn(1, 5, 6, 8)))
    assert bool(ran) != (name in NO_OPERATOR)
    assert fusion.operators.__name__ not in {OPERATORS[each].definition.__module__ for each in ran}


def test_heads_are_padded_only_for_a_class_that_asks(gpu_route, device):
    seen = []

    class Asks(attnzoo.QKVAttention):
        pads_heads = True

        def attend(self, q, k, v):
            seen.append(q.shape[-1])
            return v

    class Inherits(Asks):
        pass

    for kind in (Asks, Inherits):
        kind(10).to(device).half()(torch.ones(1, 2, 2, 10, device=device).half())
    assert seen == [16, 10]


def test_a_subclass_may_add_to_our_count_and_set_its_symmetries():
    class Mine(attnzoo.info("tea").cls):
        def __init__(self, dim):
            super().__init__(dim)
            self.symmetries = {"flip"}

        def macs(self, height, width):
            return super().macs(height, width) + 1

    assert Mine(8).macs(4, 5) == attnzoo.build("tea", 8).macs(4, 5) + 1
    assert attnzoo.symmetry.declared(Mine(8)) == {"flip"}
