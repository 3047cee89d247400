"""Torch's own operators only, with symbolic sizes and linear memory: for any device, and export."""

import torch
from torch import Tensor

from ..ops.box import Box
from ..ops.dispatch import FastPath
from ..ops.precision import no_autocast, wide_dtype
from .tiling import Tiling


def why_unavailable(device: torch.device) -> None:
    return None


def _box_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, scale: float, need_lse: bool
) -> tuple[Tensor, Tensor | None]:
    tiling, wide = Tiling(box, q.shape[1], q.shape[2], q.device), wide_dtype(q)
    logits = (tiling.queries(q.to(wide)) * scale) @ tiling.keys(k.to(wide)).transpose(-1, -2)
    if bias is not None:
        logits = logits + tiling.bias(bias.to(wide))
    logits = logits.masked_fill(~tiling.seen(), -torch.inf)
    out = tiling.scatter(logits.softmax(-1) @ tiling.keys(v.to(wide))).to(q.dtype)
    return out, tiling.scatter(logits.logsumexp(-1, keepdim=True))[..., 0] if need_lse else None


def _cell_weights(length: int, grid: int, like: Tensor) -> Tensor:
    """(grid, length): the share of each position in each cell's mean."""
    cell = torch.arange(grid, device=like.device)[:, None]
    position = torch.arange(length, device=like.device)
    inside = ((position + 1) * grid > cell * length) & (position * grid < (cell + 1) * length)
    weights = inside.to(like.dtype)
    return weights / weights.sum(1, keepdim=True)


def _average_pool(x: Tensor, grid: int) -> Tensor:
    """As two products, because `adaptive_avg_pool2d` exports with its kernel size frozen."""
    wide = x.to(wide_dtype(x)).flatten(3)
    with no_autocast(x):
        columns = _cell_weights(x.shape[2], grid, wide) @ wide
        cells = _cell_weights(x.shape[1], grid, wide) @ columns.flatten(2)
    return cells.unflatten(2, (grid, *x.shape[3:])).to(x.dtype)


box_attention = FastPath(_box_attention)
average_pool = FastPath(_average_pool)
