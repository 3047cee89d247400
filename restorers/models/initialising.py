"""Models that are compared start alike, so that a gain is the attention's and not the start's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import attnzoo
from attnzoo.blocks.heads import MultiHead
from attnzoo.blocks.qkv import swin_linear
from attnzoo.registry import BUILT_IN, Spec
from attnzoo.seeding import seeded


def seeded_block(attention: Spec, dim: int, seed: int, **place: Any) -> nn.Module:
    """`build_at`, drawing from `seed`. Projections left at torch's default start get ours."""
    with seeded(seed), _DefaultDraws() as defaults:
        block = attnzoo.build_at(attention, dim, **place)
    if type(block) in BUILT_IN or isinstance(block, MultiHead):
        return block
    projections = [
        layer
        for layer in block.modules()
        if isinstance(layer, nn.Linear) and dim in layer.weight.shape and not layer.weight.is_meta
    ]
    with seeded(seed), torch.no_grad():
        for layer, weight in zip(projections, _our_weights(projections, dim), strict=True):
            if defaults.untouched(layer.weight):
                layer.weight.copy_(weight)
                if layer.bias is not None and defaults.untouched(layer.bias):
                    layer.bias.zero_()
    return block


@torch.no_grad()
def with_weights_of(source: nn.Module, net: nn.Module) -> nn.Module:
    """Where a layer of `net` is wider or narrower, the part that the two have in common."""
    for theirs, ours in zip(source.parameters(), net.parameters(), strict=True):
        common = tuple(slice(min(sides)) for sides in zip(theirs.shape, ours.shape, strict=True))
        ours[common] = theirs[common]
    return net


def _our_weights(layers: Sequence[nn.Linear], dim: int) -> list[Tensor]:
    """The very draws of `QKVAttention`, whether q, k and v are one layer or several."""
    qkv, proj = swin_linear(dim, 3 * dim).weight, swin_linear(dim, dim).weight
    weights: dict[nn.Linear, Tensor] = {}
    inputs = [layer for layer in layers if layer.in_features == dim]
    if squares := [layer for layer in inputs[1:] if layer.out_features == dim]:
        weights[squares[-1]] = proj
        inputs.remove(squares[-1])
    while sum(widths := [layer.out_features for layer in inputs]) > len(qkv):
        inputs.pop()
    if inputs:  # the values come last, as in the controls
        weights |= zip(inputs, qkv[-sum(widths) :].split(widths), strict=True)
    return [
        weights[x] if x in weights else swin_linear(x.in_features, x.out_features).weight
        for x in layers
    ]


class _DefaultDraws(TorchFunctionMode):
    """Remembers what torch's layers first drew. A version count would miss writes to `.data`."""

    def __init__(self) -> None:
        super().__init__()
        self._first: dict[Tensor, Tensor] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function in (nn.init.kaiming_uniform_, nn.init.uniform_) and result not in self._first:
            self._first[result] = result.detach().clone()
        return result

    def untouched(self, weight: Tensor) -> bool:
        return weight in self._first and torch.equal(weight, self._first[weight])
