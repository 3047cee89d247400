"""Zero channels that bring a width up to one that tensor cores run at full speed.

Padding lives only in activations. Parameters keep their published shapes.
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from .dispatch import forced_backend
from .precision import HALF, compute_dtype


class Padding(NamedTuple):
    """The last axis holds groups of `size` channels, each followed by zeros up to `padded`."""

    size: int
    padded: int

    def pad(self, x: Tensor) -> Tensor:
        if self.size == self.padded:
            return x
        groups = x.unflatten(-1, (x.shape[-1] // self.size, self.size))
        return F.pad(groups, (0, self.padded - self.size)).flatten(-2)

    def crop(self, x: Tensor) -> Tensor:
        if self.size == self.padded:
            return x
        groups = x.unflatten(-1, (x.shape[-1] // self.padded, self.padded))
        return groups[..., : self.size].flatten(-2)


def aligned(size: int, like: Tensor) -> Padding:
    """The padding that pays for `size` channels computed from `like`: 30 to 32, 180 to 192."""
    backend = forced_backend() or ("triton" if like.is_cuda else None)
    if backend != "triton" or compute_dtype(like) not in HALF:
        return Padding(size, size)
    return Padding(size, size + -size % (16 if size <= 128 else 64))
