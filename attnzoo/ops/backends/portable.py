"""Torch's own operators only, with symbolic sizes and linear memory: for any device, and export."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..box import Box
from ..dispatch import FastPath
from ..precision import no_autocast, wide_dtype

SLIDING_TILE = 8


def why_unavailable(device: torch.device) -> None:
    return None


class _Tiles(NamedTuple):
    """One axis, cut into tiles of queries, each with the run of keys that covers their spans."""

    queries: Tensor  # (tiles, queries): positions
    keys: Tensor  # (tiles, keys): positions
    seen: Tensor  # (tiles, queries, keys)
    bias_index: Tensor  # (tiles, queries, keys)
    place: Tensor  # (length,): where each position is in the flattened `queries`


def _tiles(box: Box, length: int, device: torch.device) -> _Tiles:
    size = SLIDING_TILE if box.sliding else box.window
    reach = size + box.window - 1 if box.sliding else size
    per_grid = ((length + box.dilation - 1) // box.dilation + box.offset + size - 1) // size
    tile = torch.arange(box.dilation * per_grid, device=device)[:, None, None]
    grid = tile // per_grid
    steps = ((length - grid + box.dilation - 1) // box.dilation).clamp(min=1)
    # Queries off the map repeat one on it, so that no softmax is empty.
    query = (
        (tile - grid * per_grid) * size - box.offset + torch.arange(size, device=device)[:, None]
    )
    query = torch.minimum(query.clamp(min=0), steps - 1)
    key = box.first_key(query[:, :1], steps) + torch.arange(reach, device=device)
    position = torch.arange(length, device=device)
    return _Tiles(
        (query * box.dilation + grid).clamp(0, length - 1)[:, :, 0],
        (key * box.dilation + grid).clamp(0, length - 1)[:, 0],
        box.sees(query, key, steps),
        box.bias_index(query, key),
        position % box.dilation * per_grid * size + position // box.dilation + box.offset,
    )


def _box_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, scale: float, need_lse: bool
) -> tuple[Tensor, Tensor | None]:
    rows, columns = _tiles(box, q.shape[1], q.device), _tiles(box, q.shape[2], q.device)

    def gather(x: Tensor, ys: Tensor, xs: Tensor) -> Tensor:
        """(B, heads, tile rows, tile columns, tokens, head_dim)"""
        pixels = (ys[:, None, :, None] * x.shape[2] + xs[:, None]).flatten(2)
        flat = x.to(wide_dtype(x)).permute(0, 3, 1, 2, 4).flatten(2, 3)
        return flat.index_select(2, pixels.flatten()).unflatten(2, pixels.shape)

    def pairs(y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Both broadcast to (tile rows, tile columns, query y, query x, key y, key x)."""
        return y[:, None, :, None, :, None], x[:, None, :, None]

    def scatter(x: Tensor) -> Tensor:
        """Undoes `gather` for the queries."""
        tiled = x.unflatten(4, (rows.queries.shape[1], columns.queries.shape[1]))
        flat = tiled.permute(0, 2, 4, 3, 5, 1, 6).flatten(3, 4).flatten(1, 2)
        return flat.index_select(1, rows.place).index_select(2, columns.place)

    keys, values = gather(k, rows.keys, columns.keys), gather(v, rows.keys, columns.keys)
    logits = (gather(q, rows.queries, columns.queries) * scale) @ keys.transpose(-1, -2)
    if bias is not None:
        y, x = pairs(rows.bias_index, columns.bias_index)
        index = (y * bias.shape[2] + x).flatten()
        logits = logits + bias.flatten(1).to(logits.dtype)[:, index].view(logits.shape[1:])
    seen = torch.logical_and(*pairs(rows.seen, columns.seen)).flatten(4, 5).flatten(2, 3)
    logits = logits.masked_fill(~seen, -torch.inf)
    out = scatter(logits.softmax(-1) @ values).to(q.dtype)
    return out, scatter(logits.logsumexp(-1, keepdim=True))[..., 0] if need_lse else None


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
