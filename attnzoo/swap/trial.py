"""Structure can mislead: someone's copy of a model may compute something else with its parts."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.dispatch import use_backend


@torch.no_grad()
def agree(
    old: nn.Module, call: Callable[[Any, Tensor], Tensor], block: Any, size: tuple[int, int]
) -> bool:
    """Whether `call(old, x)` equals `block(x)`, unshifted, on one random map of this size."""
    old, block = (copy.deepcopy(m).to("cpu", torch.float64).eval() for m in (old, block))
    block.shift = 0
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1, *size, block.dim, generator=generator, dtype=torch.float64, device="cpu")
    with use_backend("reference"):
        expected, result = call(old, x).reshape(x.shape), block(x)
    # Loose enough for a host that takes its softmax in float32.
    return bool((result - expected).norm() <= 1e-5 * expected.norm())
