"""Which keys an attention kernel has at hand.

A task is one head of one band of rows. For each column of tiles it holds the keys and values in
reach in a dense *strip*, in which those of any one tile are consecutive. The strip's columns are a
ring: as it moves right, those that come into reach take the slots of those that leave.
"""

from typing import Any, NamedTuple

from .patches import gather, scatter
from .simd import LANES, inline, load, splat, store, where


class Tile(NamedTuple):
    """One axis of a tile: a row of `Axis.tiles`, and one of `Axis.starts`."""

    queries: Any
    keys: Any
    place: Any
    first_slot: Any
    starts: Any


@inline
def task_place(job, task):
    """A task's image and head, its range of row tiles, and the run of key rows that they need."""
    band, image = task // job.heads % job.band_count, task // job.heads // job.band_count
    first, end = job.bands[2 * band], job.bands[2 * band + 1]
    top, bottom = tile_at(job.rows, first).keys, tile_at(job.rows, end - 1).keys
    rows = (bottom[0] - top[0]) // job.dilation + bottom[1]
    return image, task % job.heads, first, end, (top[0], rows)


@inline
def tile_at(axis, index):
    row = axis.tiles + 6 * index
    return Tile((row[0], row[1]), (row[2], row[3]), row[4], row[5], axis.starts + index * LANES)


@inline
def slot_of(x, j):
    slot = x.first_slot + j
    return slot if slot < x.keys[1] else slot - x.keys[1]


@inline
def _kept(job, column):
    """How many columns of the strip stay in it from the tile before."""
    if not 0 < column < job.columns.tile_count:
        return 0
    before, width = tile_at(job.columns, column - 1).keys
    first, count = tile_at(job.columns, column).keys
    moved, other_grid = divmod(first - before, job.dilation)
    return 0 if other_grid or count != width else max(width - moved, 0)


@inline
def _key_columns(job, image, head, band, x, j, end):
    """The strip's columns from j to `end` or the ring's end: their patch, slot and count."""
    slot = slot_of(x, j)
    count = min(end - j, x.keys[1] - slot)
    at = (image, head, band, (x.keys[0] + j * job.dilation, count), job.dilation)
    return at, slot * job.padded, count


@inline
def keys_in_strip(job, band, y, x):
    return (y.keys[0] - band[0]) // job.dilation * x.keys[1] * job.padded, y.keys[1] * x.keys[1]


@inline
def load_strip(job, image, head, band, column):
    x = tile_at(job.columns, column)
    for j in range(x.keys[1]):
        store(job.masks + j * LANES, hidden_lanes(x, j, job.columns.window))
    j = _kept(job, column)
    while j < x.keys[1]:
        at, slot, count = _key_columns(job, image, head, band, x, j, x.keys[1])
        j += count
        gather(job.k, at, job.keys + slot, x.keys[1], job.size, job.padded)
        gather(job.v, at, job.values + slot, x.keys[1], job.size, job.padded)


@inline
def flush_strip(job, image, head, band, column, grads, sums):
    """Adds the gradients of the keys and values that now leave the strip to their maps."""
    x = tile_at(job.columns, column)
    j, leaving = 0, x.keys[1] - _kept(job, column + 1)
    while j < leaving:
        at, slot, count = _key_columns(job, image, head, band, x, j, leaving)
        j += count
        for i in range(2):
            scatter(grads[i], at, sums[i] + slot, x.keys[1], job.size, job.padded, True)


@inline
def hidden_lanes(tile, key, window):
    """-1 in the lanes that don't see this row or column of the tile's keys, and 0 in the rest."""
    step = key - load(tile.starts)
    return where(step < 0, -1, where(step < window, splat(step, 0), -1))
