"""Box attention as many small dense ones: tiles of queries, each with its halo of keys."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.box import Box, Span

SLIDING_TILE = 8


class Axis(NamedTuple):
    """One axis, cut into tiles of queries, each with the run of keys that covers their spans."""

    queries: Tensor  # (tiles, queries): positions
    keys: Tensor  # (tiles, keys): positions. With `zero_pad`, one past the last is a zero key
    seen: Tensor  # (tiles, queries, keys)
    bias_index: Tensor  # (tiles, queries, keys)
    place: Tensor  # (length,): where each position is in the flattened `queries`


def tiled_axis(span: Span, length: int, device: torch.device) -> Axis:
    """`length` is that of the queries' map."""
    dilation, key_length = span.dilation, span.key_length(length)
    most = (length + dilation - 1) // dilation
    size, reach = _tile_sides(span, most)
    per_grid = (most + span.offset + size - 1) // size
    tile = torch.arange(dilation * per_grid, device=device)[:, None, None]
    grid = tile // per_grid
    steps, key_steps = (
        ((side - grid + dilation - 1) // dilation).clamp(min=1) for side in (length, key_length)
    )
    # Queries off the map repeat one on it, so that no softmax is empty.
    query = (tile - grid * per_grid) * size - span.offset
    query = query + torch.arange(size, device=device)[:, None]
    query = torch.minimum(query.clamp(min=0), steps - 1)
    key = span.first_key(query[:, :1], key_steps) + torch.arange(reach, device=device)
    keys = (key * dilation + grid).clamp(0, key_length - 1)
    if span.zero_pad:
        keys = torch.where((key >= 0) & (key < key_steps), keys, key_length)
    position = torch.arange(length, device=device)
    return Axis(
        (query * dilation + grid).clamp(0, length - 1)[:, :, 0],
        keys[:, 0],
        span.sees(query, key, key_steps),
        span.bias_index(query, key),
        position % dilation * per_grid * size + position // dilation + span.offset,
    )


def _tile_sides(span: Span, steps: int) -> tuple[int, int]:
    """How many queries a tile has, and how many keys."""
    if span.sliding:
        cells = max(SLIDING_TILE // span.cell, 1)
        return cells * span.key_stride, span.keys + (cells - 1) * span.query_stride
    # Where sizes are not traced, a window much larger than the map need not be filled up.
    fixed_size = not (torch.compiler.is_compiling() or torch.jit.is_tracing())
    if fixed_size and 0 < steps < span.queries and not (span.offset or span.zero_pad):
        return steps, span.key_length(steps) + span.halo // span.key_stride
    return span.queries, span.keys


def with_zero_key(x: Tensor, box: Box) -> Tensor:
    """Keys or values, as `Axis.keys` indexes them."""
    return F.pad(x, (0, 0, 0, 0, 0, 1, 0, 1)) if box.rows.zero_pad else x


class HaloTiles:
    """Tiled tensors are (B, heads, tile rows, tile columns, tokens, head_dim)."""

    def __init__(self, box: Box, height: int, width: int, device: torch.device) -> None:
        self.box, self.rows = box, tiled_axis(box.rows, height, device)
        self.columns = tiled_axis(box.columns, width, device)

    def queries(self, x: Tensor) -> Tensor:
        return _gather(x, self.rows.queries, self.columns.queries)

    def keys(self, x: Tensor) -> Tensor:
        return _gather(with_zero_key(x, self.box), self.rows.keys, self.columns.keys)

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
