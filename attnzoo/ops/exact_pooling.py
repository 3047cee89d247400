"""Pooling whose result stays the same when the map is shifted, at any size.

Both turn keys and values of (B, H, W, heads, head_dim) into (B, grid, grid, heads, head_dim).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .precision import no_autocast, wide_dtype


def slot_pool(k: Tensor, v: Tensor, weight: Tensor, grid: int) -> tuple[Tensor, Tensor]:
    """Each row of `weight`, (grid², dim), scores the keys, and its softmax averages all tokens."""
    keys, values = (x.flatten(3).flatten(1, 2).to(wide_dtype(x)) for x in (k, v))
    with no_autocast(k):
        shares = (weight.to(keys.dtype) @ keys.mT).softmax(-1)
        pooled_k, pooled_v = ((shares @ x).unflatten(1, (grid, grid)) for x in (keys, values))
    return _as_heads(pooled_k, k), _as_heads(pooled_v, v)


def polyphase_pool(k: Tensor, v: Tensor, weight: Tensor, grid: int) -> tuple[Tensor, Tensor]:
    """`average_pool` on cells that wrap round the map, starting at the key that scores highest.

    `weight` is (1, dim). Its gradient is straight-through; those of `k` and `v` are the true ones.
    """
    keys, values = (x.flatten(3).to(wide_dtype(x)) for x in (k, v))
    height, width = k.shape[1:3]
    with no_autocast(k):
        scores = (keys.detach() @ weight.to(keys.dtype).mT)[..., 0]
        places = torch.arange(height * width, device=k.device)
        start = (places == anchor(scores.detach())[:, None]).to(keys.dtype)
        if scores.requires_grad:
            soft = scores.flatten(1).softmax(1)
            start = start + (soft - soft.detach())
        start = start.unflatten(1, (height, width))
        down, across = _cell_weights(start.sum(2), grid), _cell_weights(start.sum(1), grid)[:, None]
        pooled_k, pooled_v = (
            (down @ (across @ x).flatten(2)).unflatten(2, (grid, x.shape[3]))
            for x in (keys, values)
        )
    return _as_heads(pooled_k, k), _as_heads(pooled_v, v)


def anchor(scores: Tensor) -> Tensor:
    """For (B, H, W) scores, the flat index of the highest that is not inside a flat region.

    A flat ground ties with itself, and its first pixel would stay put while the picture moved.
    Other ties go to the first in reading order, even if rounding has parted them.
    """
    rounding = torch.finfo(scores.dtype).eps ** (2 / 3) * scores.abs().amax((1, 2), keepdim=True)
    above, left = ((scores - scores.roll(1, axis)).abs() for axis in (1, 2))
    scores = scores.masked_fill(torch.maximum(above, left) <= rounding, -torch.inf)
    best = scores >= scores.amax((1, 2), keepdim=True) - rounding
    return best.flatten(1).to(scores.dtype).argmax(1)


def _cell_weights(start: Tensor, grid: int) -> Tensor:
    """(B, grid, length): each position's share in each cell, from a one-hot `start`, (B, length).

    It is linear in `start`, which carries the gradient, and running sums keep it linear in memory.
    """
    length = start.shape[1]
    cell = torch.arange(grid, device=start.device)[:, None]
    first, end = cell * length // grid, ((cell + 1) * length + grid - 1) // grid
    running = F.pad(torch.cat([start, start], 1).cumsum(1), (1, 0))
    after = torch.arange(length, device=start.device) + length + 1
    upper, lower = (running.index_select(1, (after - edge).flatten()) for edge in (first, end))
    return (upper - lower).unflatten(1, (grid, length)) / (end - first)


def _as_heads(pooled: Tensor, like: Tensor) -> Tensor:
    return pooled.unflatten(3, like.shape[3:]).to(like.dtype)
