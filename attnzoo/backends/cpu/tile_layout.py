"""Cuts each axis of a map into tiles of queries, and finds the run of keys that a tile needs."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.box import Box

TILE = 4  # TILE × TILE queries fill the lanes of a vector
BAND = 32  # rows of queries in a task, if the window allows


class Axis(NamedTuple):
    """A *run* is a first position and a count; its pixels lie `dilation` apart."""

    tile_count: int
    # (tiles, 6): the runs of queries and of keys, their firsts' bias index, the first key's slot
    tiles: Tensor
    starts: Tensor  # (tiles, LANES): which of the tile's keys is the first that each lane sees
    window: int  # how many keys a lane sees


class TileLayout(NamedTuple):
    rows: Axis
    columns: Axis
    bands: Tensor  # (bands, 2): ranges of row tiles
    rounds: list[Tensor]  # sets of bands that share no key, so each can add to dk and dv at once
    most_keys: tuple[int, int, int]  # rows in a band, rows in a tile, columns in a tile
    # (rows, columns, LANES): each lane's entry, by the first lane's place. Empty without a bias.
    bias_index: Tensor
    dilation: int
    lead: int  # how many columns after its queries a tile may prefetch keys


@lru_cache(64)
def box_tiling(box: Box, height: int, width: int, dtype: torch.dtype, biased: bool) -> TileLayout:
    rows, columns = (
        [_box_tiles(box, length, grid) for grid in range(min(box.dilation, length))]
        for length in (height, width)
    )
    # Bands this tall share keys only with their neighbours. Fixed windows are never split.
    group = -(-box.window // TILE) * (2 if box.sliding else 1)
    bands, first = [], 0
    for tiles, _ in rows:
        groups = torch.arange(0, len(tiles), group, device="cpu")
        if not box.sliding:
            groups = (tiles[:, 0] == tiles[:, 2]).nonzero()[:, 0]
        count = max(min(len(tiles) // group, round(len(tiles) * TILE / BAND)), 1)
        edges = [first + int(part[0]) for part in groups.tensor_split(count)]
        first += len(tiles)
        bands += list(zip(edges, [*edges[1:], first], strict=True))
    rounds = [bands[::2], bands[1::2]] if box.sliding else [bands]
    return _tiling(rows, columns, bands, rounds, box, dtype, biased)


def _box_tiles(box: Box, length: int, grid: int) -> tuple[Tensor, Tensor]:
    """`Axis.tiles` for one dilated sub-grid, and where the keys of each tile's queries start."""
    step = torch.arange(len(range(grid, length, box.dilation)), device="cpu")
    steps = step[-1] + 1
    first = box.first_key(step, steps)
    first, end = first.clamp(min=0), torch.minimum(first + box.window, steps)
    query = step[(step if box.sliding else step - first) % TILE == 0]
    last = torch.cat([query[1:], steps[None]]) - 1
    key = first[query]
    runs = (
        query * box.dilation + grid,
        last + 1 - query,
        key * box.dilation + grid,
        end[last] - key,
    )
    lanes = torch.minimum(query[:, None] + torch.arange(TILE, device="cpu"), last[:, None])
    return torch.stack([*runs, box.bias_index(query, key), key % runs[3] * box.sliding], 1), first[
        lanes
    ] - key[:, None]


@lru_cache(64)
def dense_tiling(queries: torch.Size, keys: torch.Size) -> TileLayout:
    """Every query sees every key, so the backward pass takes all the rows as one band."""

    def tiles(length: int, reach: int) -> list[tuple[Tensor, Tensor]]:
        runs = [(i, min(TILE, length - i), 0, reach, 0, 0) for i in range(0, length, TILE)]
        return [(torch.tensor(runs, device="cpu"), torch.zeros(len(runs), TILE, device="cpu"))]

    rows, columns = map(tiles, queries, keys)
    count, step = len(rows[0][0]), BAND // TILE // 2
    bands = [(first, min(first + step, count)) for first in range(0, count, step)]
    return _tiling(
        rows, columns, bands, [[(0, count)]], Box(max(keys), False), torch.float32, False
    )


def _tiling(
    rows: list[tuple[Tensor, Tensor]],
    columns: list[tuple[Tensor, Tensor]],
    bands: list[tuple[int, int]],
    rounds: list[list[tuple[int, int]]],
    box: Box,
    dtype: torch.dtype,
    biased: bool,
) -> TileLayout:
    (ys, y_starts), (xs, x_starts) = (map(torch.cat, zip(*a, strict=True)) for a in (rows, columns))
    ranges, *sets = (torch.tensor(x, device="cpu") for x in (bands, *rounds) if x)
    first, end = ranges.T
    band_rows = (ys[end - 1, 2] - ys[first, 2]) // box.dilation + ys[end - 1, 3]
    return TileLayout(
        Axis(len(ys), ys, y_starts.repeat_interleave(TILE, 1).to(dtype), box.window),
        Axis(len(xs), xs, x_starts.repeat(1, TILE).to(dtype), box.window),
        ranges,
        sets,
        (int(band_rows.max()), int(ys[:, 3].max()), int(xs[:, 3].max())),
        _bias_index(2 * box.window - 1) if biased else ys.new_empty(0, 0, 0),
        box.dilation,
        box.window // 2 + TILE if box.sliding else box.window,
    )


@lru_cache(8)
def _bias_index(side: int) -> Tensor:
    """A lane that sees nothing may read any entry."""
    places, lanes = (torch.arange(n, device="cpu") for n in (side + TILE - 1, TILE))
    along = (places[:, None] + lanes - (TILE - 1)).clamp(0, side - 1)
    return (along[:, None, :, None] * side + along[:, None]).flatten(2)
