"""Which keys an attention kernel has at hand.

A task is one head of one band of rows. For each column of tiles it holds the keys and values in
reach in a dense *strip*, in which those of any one tile are consecutive. The strip's columns are a
ring: as it moves right, those that come into reach take the slots of those that leave.
"""

from typing import Any, NamedTuple

from .patches import clear, gather, scatter
from .simd import LANES, inline, load, splat, store, where


class Tile(NamedTuple):
    """One axis of a tile: a row of each of `Axis`'s tables."""

    queries: Any
    keys: Any
    first_slot: Any
    next_key: Any
    starts: Any
    places: Any


@inline
def task_place(job, task):
    """A task's image and head, its range of row tiles, and the run of key rows that they need."""
    band, image = task // job.heads % job.band_count, task // job.heads // job.band_count
    first, end = job.bands[2 * band], job.bands[2 * band + 1]
    top, bottom = tile_at(job.rows, first).keys, tile_at(job.rows, end - 1).keys
    rows = (bottom[0] - top[0]) // job.rows.dilation + bottom[1]
    return image, task % job.heads, first, end, (top[0], rows)


@inline
def tile_at(axis, index):
    row = axis.tiles + 6 * index
    starts, places = axis.starts + index * LANES, axis.places + index * axis.places_step
    return Tile((row[0], row[1]), (row[2], row[3]), row[4], row[5], starts, places)


@inline
def _slot_of(x, j):
    slot = x.first_slot + j
    return slot if slot < x.keys[1] else slot - x.keys[1]


@inline
def _kept(job, column):
    """How many columns of the strip stay in it from the tile before."""
    if not 0 < column < job.columns.tile_count:
        return 0
    before, width = tile_at(job.columns, column - 1).keys
    first, count = tile_at(job.columns, column).keys
    moved, other_grid = divmod(first - before, job.columns.dilation)
    return 0 if other_grid or count != width else max(width - moved, 0)


@inline
def _key_columns(job, image, head, band, x, j, end):
    """The strip's columns from j to `end` or the ring's end: their patch and their slot."""
    slot, dilation = _slot_of(x, j), (job.rows.dilation, job.columns.dilation)
    columns = (x.keys[0] + j * dilation[1], min(end - j, x.keys[1] - slot))
    return (image, head, band, columns, dilation), slot


@inline
def _on_map(job, at, x):
    """The part of a patch that is not zero padding, and how many keys into the patch it starts."""
    rows, above = _clipped(at[2], job.rows)
    columns, left = _clipped(at[3], job.columns)
    return (at[0], at[1], rows, columns, at[4]), above * x.keys[1] + left


@inline
def _clipped(run, axis):
    first, count = run
    if first >= 0 and first + (count - 1) * axis.dilation < axis.length:
        return run, 0
    before = max(-(first // axis.dilation), 0)
    end = min(-((first - axis.length) // axis.dilation), count)
    return (first + before * axis.dilation, max(end - before, 0)), before


@inline
def keys_in_strip(job, band, y, x):
    """The first of a tile's keys, and their count."""
    return (y.keys[0] - band[0]) // job.rows.dilation * x.keys[1], y.keys[1] * x.keys[1]


@inline
def load_strip(job, image, head, band, column):
    x = tile_at(job.columns, column)
    for j in range(x.keys[1] if job.masked else 0):
        store(job.masks + _slot_of(x, j) * LANES, hidden_lanes(x, j, job.columns.window))
    j = _kept(job, column)
    while j < x.keys[1]:
        at, slot = _key_columns(job, image, head, band, x, j, x.keys[1])
        real, skipped = _on_map(job, at, x)
        j += at[3][1]
        for source, strip in ((job.k, job.keys), (job.v, job.values)):
            if real[2][1] < at[2][1] or real[3][1] < at[3][1]:
                clear(source, at, strip + slot * source.padded, x.keys[1])
            gather(source, real, strip + (slot + skipped) * source.padded, x.keys[1])


@inline
def flush_strip(job, image, head, band, column, grads, sums):
    """Moves the gradients of the keys and values that now leave the strip to their maps."""
    x = tile_at(job.columns, column)
    j, leaving = 0, x.keys[1] - _kept(job, column + 1)
    while j < leaving:
        at, slot = _key_columns(job, image, head, band, x, j, leaving)
        real, skipped = _on_map(job, at, x)
        j += at[3][1]
        for i in range(2):
            grad = grads[i]
            scatter(grad, real, sums[i] + (slot + skipped) * grad.padded, x.keys[1], job.shared)
            clear(grad, at, sums[i] + slot * grad.padded, x.keys[1])


@inline
def hidden_lanes(tile, key, window):
    """-1 in the lanes that don't see this row or column of the tile's keys, and 0 in the rest."""
    step = key - load(tile.starts)
    return where(step < 0, -1, where(step < window, splat(step, 0), -1))
