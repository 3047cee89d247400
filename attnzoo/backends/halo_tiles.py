"""Box attention as many small dense ones: tiles of queries, each with its halo of keys."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.box import Box

SLIDING_TILE = 8


class Axis(NamedTuple):
    """One axis, cut into tiles of queries, each with the run of keys that covers their spans."""

    queries: Tensor  # (tiles, queries): positions
    keys: Tensor  # (tiles, keys): positions
    seen: Tensor  # (tiles, queries, keys)
    bias_index: Tensor  # (tiles, queries, keys)
    place: Tensor  # (length,): where each position is in the flattened `queries`


def tiled_axis(box: Box, length: int, device: torch.device) -> Axis:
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
    return Axis(
        (query * box.dilation + grid).clamp(0, length - 1)[:, :, 0],
        (key * box.dilation + grid).clamp(0, length - 1)[:, 0],
        box.sees(query, key, steps),
        box.bias_index(query, key),
        position % box.dilation * per_grid * size + position // box.dilation + box.offset,
    )


class HaloTiles:
    """Tiled tensors are (B, heads, tile rows, tile columns, tokens, head_dim)."""

    def __init__(self, box: Box, height: int, width: int, device: torch.device) -> None:
        self.rows, self.columns = tiled_axis(box, height, device), tiled_axis(box, width, device)

    def queries(self, x: Tensor) -> Tensor:
        return _gather(x, self.rows.queries, self.columns.queries)

    def keys(self, x: Tensor) -> Tensor:
        return _gather(x, self.rows.keys, self.columns.keys)

    def seen(self) -> Tensor:
        """(tile rows, tile columns, queries, keys)"""
        seen = torch.logical_and(*_pairs(self.rows.seen, self.columns.seen))
        return seen.flatten(4, 5).flatten(2, 3)

    def bias(self, table: Tensor) -> Tensor:
        """(heads, tile rows, tile columns, queries, keys)"""
        y, x = _pairs(self.rows.bias_index, self.columns.bias_index)
        index = (y * table.shape[2] + x).flatten(4, 5).flatten(2, 3)
        return table.flatten(1).index_select(1, index.flatten()).unflatten(1, index.shape)

    def scatter(self, x: Tensor) -> Tensor:
        """Undoes `queries`."""
        tiled = x.unflatten(4, (self.rows.queries.shape[1], self.columns.queries.shape[1]))
        flat = tiled.permute(0, 2, 4, 3, 5, 1, 6).flatten(3, 4).flatten(1, 2)
        return flat.index_select(1, self.rows.place).index_select(2, self.columns.place)


def _gather(x: Tensor, ys: Tensor, xs: Tensor) -> Tensor:
    pixels = (ys[:, None, :, None] * x.shape[2] + xs[:, None]).flatten(2)
    flat = x.permute(0, 3, 1, 2, 4).flatten(2, 3)
    return flat.index_select(2, pixels.flatten()).unflatten(2, pixels.shape)


def _pairs(y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Both broadcast to (tile rows, tile columns, query y, query x, key y, key x)."""
    return y[:, None, :, None, :, None], x[:, None, :, None]
