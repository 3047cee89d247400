"""Rearranging a map's pixels before a block's projections, and back after them.

That commutes with all that acts on each pixel alone, so a norm and a residual stay fused.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Order(NamedTuple):
    """Both are (B or 1, rows, columns), and count the other map's pixels by rows. None keeps it."""

    forth: Tensor | None = None
    back: Tensor | None = None

    def apply(self, x: Tensor) -> Tensor:
        return x if self.forth is None else _take(x, self.forth)

    def undo(self, x: Tensor) -> Tensor:
        return x if self.back is None else _take(x, self.back)


def _take(x: Tensor, index: Tensor) -> Tensor:
    batch, height, width, channels = x.shape
    index = index + torch.arange(batch, device=x.device)[:, None, None] * (height * width)
    return x.flatten(0, 2).index_select(0, index.flatten()).view(*index.shape, channels)


def round_up(length: int, multiple: int) -> int:
    return (length + multiple - 1) // multiple * multiple


def _remainder(index: Tensor, divisor: int) -> Tensor:
    return index - index // divisor * divisor  # torch.onnx can't translate % by a symbolic size


def mirrored(index: Tensor, length: int) -> Tensor:
    """Folds places beyond `length` back, as a mirror at each end would."""
    index = _remainder(index, 2 * length)
    return torch.minimum(index, 2 * length - 1 - index)


def padded(x: Tensor, multiple: int) -> Order:
    """Mirrors the map at its far edges, until its sides are multiples of this."""
    height, width = x.shape[1:3]
    # An exported graph has to serve every size.
    if not (torch.compiler.is_exporting() or height % multiple or width % multiple):
        return Order()
    return dealt(x, multiple, interleaved=False)


def dealt(x: Tensor, count: int, interleaved: bool = True) -> Order:
    """Pads likewise, then makes each window of `count`² pixels an even grid over the whole map."""
    forth, back = [], []
    for length in x.shape[1:3]:
        step = (length + count - 1) // count
        new, old = (torch.arange(n, device=x.device) for n in (step * count, length))
        if interleaved:
            new, old = (
                new % count * step + new // count,
                _remainder(old, step) * count + old // step,
            )
        forth.append(mirrored(new, length))
        back.append(old)
    return Order(
        (forth[0][:, None] * x.shape[2] + forth[1])[None],
        (back[0][:, None] * forth[1].shape[0] + back[1])[None],
    )
