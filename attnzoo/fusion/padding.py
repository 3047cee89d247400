"""Zero channels that bring a width up to one that tensor cores run at full speed.

Padding lives only in activations. Parameters keep their published shapes.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch.fusable import fusing
from ..dispatch.settings import backends_for
from ..ops.precision import HALF, compute_dtype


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

    def real_channels(self, x: Tensor) -> Tensor:
        """Which channels of a padded `x` are not padding."""
        return torch.arange(x.shape[-1], device=x.device) % self.padded < self.size


def aligned(size: int, like: Tensor) -> Padding:
    """The padding that pays for `size` channels computed from `like`: 30 to 32, 180 to 192."""
    if compute_dtype(like) not in HALF or backends_for(like.device)[0] != "triton" or not fusing():
        return Padding(size, size)
    return Padding(size, size + -size % (16 if size <= 128 else 64))
