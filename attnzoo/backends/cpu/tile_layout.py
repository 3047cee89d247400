"""Cuts each axis of a map into tiles of queries, and finds the run of keys that a tile needs."""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...ops.box import Box, Span
from .simd import LANES

TILE = 4  # TILE × TILE queries fill the lanes of a vector
BAND = 32  # rows of queries in a task, if the window allows


class Tiles(NamedTuple):
    """Those of one sub-grid of an axis. A *run* is a first position and a count."""

    # (tiles, 6): the runs of queries and of keys, the first key's slot, and the first to prefetch
    runs: Tensor
    starts: Tensor  # (tiles, TILE): which of the tile's keys is the first that each query sees
    entries: Tensor | None  # (tiles, keys, TILE): in the bias, along this axis


class Axis(NamedTuple):
    """All the `Tiles` of an axis, as a kernel reads them."""

    tile_count: int
    tiles: Tensor
    starts: Tensor  # (tiles, LANES)
    places: Tensor  # (tiles, keys): each key's share in where `bias_index` has its lanes' entries
    places_step: int  # from one tile's to the next
    window: int  # how many keys a lane sees
    dilation: int
    length: int  # of the keys' map


class TileLayout(NamedTuple):
    rows: Axis
    columns: Axis  # its `places` go by slot
    bands: Tensor  # (bands, 2): ranges of row tiles
    rounds: list[Tensor]  # sets of bands that share no key, so each can add to dk and dv at once
    most_keys: tuple[int, int, int]  # rows in a band, rows in a tile, columns in a tile
    bias_index: Tensor  # (places · LANES,): each lane's entry in the bias. Empty without one
    masked: bool  # whether a tile's queries see different keys
    shared: bool  # whether a key's gradient is summed over several strips
    ahead: int  # how many columns of keys a tile prefetches


@lru_cache(64)
def box_tiling(box: Box, height: int, width: int, dtype: torch.dtype, biased: bool) -> TileLayout:
    rows, columns = (
        [box_tiles(span, length, grid, biased) for grid in range(min(span.dilation, length))]
        for span, length in zip(box, (height, width), strict=True)
    )
    keys = box.rows.key_length(height), box.columns.key_length(width)
    return layout_of(box, rows, columns, keys, dtype, box.columns.bias_side)


def box_tiles(span: Span, length: int, grid: int, biased: bool = True) -> Tiles:
    step, dilation = _count(len(range(grid, length, span.dilation))), span.dilation
    steps = torch.tensor(span.key_length(len(step)), device="cpu")
    first = span.first_key(step, steps)
    end = first + span.keys
    if not span.zero_pad:
        first, end = first.clamp(min=0), torch.minimum(end, steps)
    query = step[(step if span.sliding else torch.minimum(span.place(step), step)) % TILE == 0]
    last = torch.cat([query[1:], step[-1:] + 1]) - 1
    key, count = first[query], end[last] - first[query]
    # Each tile of a fixed window prefetches its part of what the next window adds.
    beyond = (query * span.query_stride + span.window + span.halo) // span.key_stride
    ahead = end[last] if span.sliding else beyond
    runs = query * dilation + grid, last + 1 - query, key * dilation + grid, count
    lanes, entries = query[:, None] + _count(TILE), None
    if biased:
        keys = key[:, None] + _count(span.keys + TILE * span.query_stride)
        entries = span.bias_index(lanes[:, None], keys[..., None])
    starts = first[torch.minimum(lanes, last[:, None])] - key[:, None]
    return Tiles(torch.stack([*runs, key % count, ahead * dilation + grid], 1), starts, entries)


@lru_cache(64)
def dense_tiling(queries: torch.Size, keys: torch.Size) -> TileLayout:
    """Every query sees every key, so the backward pass takes all the rows as one band."""

    def tiles(length: int, reach: int) -> list[Tiles]:
        runs = [(i, min(TILE, length - i), 0, reach, 0, 0) for i in range(0, length, TILE)]
        starts = torch.zeros(len(runs), TILE, device="cpu")
        return [Tiles(torch.tensor(runs, device="cpu"), starts, None)]

    rows, columns = map(tiles, queries, keys)
    whole = layout_of(Box.fixed(list(keys)), rows, columns, keys, torch.float32, 0)
    count, step = whole.rows.tile_count, BAND // TILE // 2
    bands = [(first, min(first + step, count)) for first in range(0, count, step)]
    return whole._replace(bands=torch.tensor(bands, device="cpu"))


def layout_of(
    box: Box,
    rows: list[Tiles],
    columns: list[Tiles],
    keys: tuple[int, ...],
    dtype: torch.dtype,
    bias_width: int,
) -> TileLayout:
    """From each sub-grid's tiles, and the size of the `keys`' map."""
    (y, y_entries), (x, x_entries) = map(_axis, box, (rows, columns), keys)
    slots = (_count(x.places.shape[1]) - x.tiles[:, 4:5]) % x.tiles[:, 3:4]
    y = y._replace(
        starts=y.starts.repeat_interleave(TILE, 1).to(dtype),
        places=y.places * len(x_entries) * LANES,
    )
    x = x._replace(
        starts=x.starts.repeat(1, TILE).to(dtype),
        places=x.places.gather(1, slots) * LANES if x.places_step else x.places,
    )
    bands, apart = _bands(box.rows, rows)
    top, bottom = y.tiles[bands[:, 0]], y.tiles[bands[:, 1] - 1]
    band_rows = (bottom[:, 2] - top[:, 2]) // y.dilation + bottom[:, 3]
    return TileLayout(
        y,
        x,
        bands,
        [bands[i::apart].contiguous() for i in range(apart)],
        (int(band_rows.max()), int(y.tiles[:, 3].max()), int(x.tiles[:, 3].max())),
        (y_entries[:, None, :, None] * bias_width + x_entries[:, None]).flatten(),
        masked=bool(box.sliding),
        shared=bool(box.sliding or box.rows.halo or box.columns.halo),
        ahead=max(box.columns.key_length(TILE), 1),
    )


def _axis(span: Span, grids: list[Tiles], length: int) -> tuple[Axis, Tensor]:
    """And for each of its places, the TILE entries in the bias."""
    runs, starts = torch.cat([x.runs for x in grids]), torch.cat([x.starts for x in grids])
    most, tables = int(runs[:, 3].max()), [x.entries for x in grids if x.entries is not None]
    places, step, entries = runs.new_zeros(1, most), 0, runs.new_empty(0, TILE)
    if tables:
        used = torch.minimum(_count(most), runs[:, 3:4] - 1)[..., None].expand(-1, -1, TILE)
        each = torch.cat(tables).gather(1, used).flatten(0, 1).numpy()
        entries, places = map(torch.from_numpy, np.unique(each, return_inverse=True, axis=0))
        places, step = places.view(-1, most), most
    return Axis(len(runs), runs, starts, places, step, span.keys, span.dilation, length), entries


def _bands(span: Span, grids: list[Tiles]) -> tuple[Tensor, int]:
    """The bands, and how many of them apart two must be to share no key."""
    bands, done, apart = [], 0, 1
    for runs, _, _ in grids:
        if span.sliding:  # bands this tall share keys only with their neighbours
            group = -(-span.queries // TILE) * 2
            cuts = _count(max(len(runs) // group, 1)) * group
        else:  # a window is never split
            cuts = runs[:, 2:4].diff(dim=0, prepend=runs[:1, 2:4] - 1).any(1).nonzero()[:, 0]
        count = max(min(len(cuts), round(len(runs) * TILE / BAND)), 1)
        edges = [*(int(part[0]) for part in cuts.tensor_split(count)), len(runs)]
        first, last = runs[edges[:-1]], runs[[edge - 1 for edge in edges[1:]]]
        ends = last[:, 2] + last[:, 3] * span.dilation
        clear = torch.searchsorted(first[:, 2].contiguous(), ends)
        apart = max(apart, int((clear - _count(count)).max()))
        bands += [(done + start, done + end) for start, end in pairwise(edges)]
        done += len(runs)
    return torch.tensor(bands, device="cpu"), apart


def _count(end: int) -> Tensor:
    return torch.arange(end, device="cpu")
