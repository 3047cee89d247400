"""Structure can mislead: someone's copy of a model may compute something else with its parts."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch import use_backend
from .adapter import Adapter

Call = Callable[[Any, Tensor], Tensor]


def agree(old: nn.Module, call: Call, block: Any, size: tuple[int, int]) -> bool:
    """Whether `call(old, x)` equals `block(x)`, unshifted, on one random map of this size."""
    old, block = _precise(old), _precise(block)
    block.shift = 0
    return _same(lambda x: call(old, x), block, (*size, block.dim))


def layers_agree(adapter: Adapter, call: Call, block: Any, size: tuple[int, int]) -> bool:
    """Whether `call(layer, x)` stays as it is once `block` is installed, in a copy of the layer."""
    old, new = _precise(adapter.layer), _precise(adapter.layer)
    type(adapter)(adapter.name, new).install(_precise(block), True)
    return _same(lambda x: call(old, x), lambda x: call(new, x), (*size, block.dim))


def _precise(module: nn.Module) -> Any:
    # A result kept on a module, such as a pruned weight or an attention map, can't be deep-copied.
    kept = [x for part in module.modules() for x in vars(part).values() if isinstance(x, Tensor)]
    detached = {id(x): x.detach() for x in kept if not x.is_leaf}
    return copy.deepcopy(module, detached).to("cpu", torch.float64).eval()


@torch.no_grad()
def _same(old: Callable[..., Tensor], new: Callable[..., Tensor], shape: tuple[int, ...]) -> bool:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1, *shape, generator=generator, dtype=torch.float64, device="cpu")
    with use_backend("reference"):
        expected, result = old(x).flatten(), new(x).flatten()
    # Loose enough for a host that takes its softmax in float32.
    return bool((result - expected).norm() <= 1e-5 * expected.norm())
