"""Attention with one query in each lane, so that no softmax ever sums across a vector.

A task is one head of one band of rows. For each column of tiles it copies the keys and values in
reach to a dense *strip*, in which those of any one tile are consecutive.
"""

import math
from typing import Any, NamedTuple

from .launch import Kernel
from .patches import fold_bias, gather, read_lanes, scatter, write_lanes
from .product import multiply
from .simd import (
    LANES,
    add_to,
    exp,
    fill,
    inline,
    load,
    splat,
    store,
    transpose,
    where,
)
from .tiling import TILE


class Job(NamedTuple):
    """What both passes take. A map is `strided`, and (B, H, W, heads, head_dim)."""

    q: Any
    k: Any
    v: Any
    rows: Any
    columns: Any
    bands: Any
    band_count: int
    heads: int
    size: int  # of a head
    padded: int  # `size` in whole vectors
    window: int
    dilation: int
    scale: Any
    bias: Any  # (heads, side, side, LANES): for each place of a tile's first query, all its lanes
    side: int  # 0 without a bias, when `bias` is one vector of zeros
    keys: Any  # the strip: (keys, padded)
    values: Any
    queries: Any  # the tile: (LANES, padded)
    lanes: Any  # a tile transposed: (padded, LANES)
    weights: Any  # (the tile's keys, LANES)
    masks: Any  # (the tile's key columns, LANES)


class Tile(NamedTuple):
    """One axis of a tile: a row of `Axis.tiles`, and one of `Axis.starts`."""

    queries: Any
    keys: Any
    place: Any
    starts: Any


@Kernel
def forward(task, arguments):
    job, out, peaks, totals = arguments[0]
    image, head, first, end, band = _task(job, task)
    for column in range(job.columns.tile_count):
        x = _tile(job.columns, column)
        _load_strip(job, image, head, band, column)
        for row in range(first, end):
            y = _tile(job.rows, row)
            start, count = _keys_in_strip(job, band, y, x)
            at = (image, head, y.queries, x.queries, job.dilation)
            peak, total = _softmax(job, at, y, x, start, count)
            _mix(job, job.values + start, job.weights, count, 1 / total, out, at)
            write_lanes(peaks, at, peak, job.lanes)
            write_lanes(totals, at, total, job.lanes)


@Kernel
def backward(task, arguments):
    """Adds to `dk` and `dv`, and to the task's own table in `dbias`."""
    job, (dout, dlse), (dq, dk, dv, dbias), scratch = arguments[0]
    dkeys, dvalues, dtile, dlogits, dtable = scratch
    image, head, first, end, band = _task(job, task)
    size, padded = job.size, job.padded
    fill(dtable, job.side**2 * LANES, 0)
    for column in range(job.columns.tile_count):
        x = _tile(job.columns, column)
        if _load_strip(job, image, head, band, column):
            fill(dkeys, band[1] * x.keys[1] * padded, 0)
            fill(dvalues, band[1] * x.keys[1] * padded, 0)
        for row in range(first, end):
            y = _tile(job.rows, row)
            start, count = _keys_in_strip(job, band, y, x)
            at = (image, head, y.queries, x.queries, job.dilation)
            share = 1 / _softmax(job, at, y, x, start, count)[1]
            _compare(job, dout, at, dtile, job.values + start, count, dlogits)
            mean = splat(share, 0)
            for key in range(0, count * LANES, LANES):
                mean += load(job.weights + key) * load(dlogits + key)
            mean = mean * share - read_lanes(dlse, at, job.lanes)
            for i in range(y.keys[1]):
                for j in range(x.keys[1]):
                    key = (i * x.keys[1] + j) * LANES
                    weight = load(job.weights + key) * share
                    dlogit = weight * (load(dlogits + key) - mean)
                    store(job.weights + key, weight)
                    store(dlogits + key, dlogit * job.scale)
                    if job.side:
                        add_to(dtable + _bias_place(job, y, x, i, j), dlogit)
            shape = (count, size, LANES)
            multiply(
                (dvalues + start, padded), (job.weights, LANES, 1), (dtile, padded), shape, True
            )
            multiply(
                (dkeys + start, padded), (dlogits, LANES, 1), (job.queries, padded), shape, True
            )
            _mix(job, job.keys + start, dlogits, count, splat(share, 1), dq, at)
        if not _same_keys(job.columns, column + 1):
            at = (image, head, band, x.keys, job.dilation)
            scatter(dk, at, dkeys, x.keys[1], size, padded, True)
            scatter(dv, at, dvalues, x.keys[1], size, padded, True)
    fold_bias(dbias + task * (job.side + TILE - 1) ** 2, dtable, job.side)


@inline
def _task(job, task):
    """A task's image and head, its range of row tiles, and the run of key rows that they need."""
    band, image = task // job.heads % job.band_count, task // job.heads // job.band_count
    first, end = job.bands[2 * band], job.bands[2 * band + 1]
    top, bottom = _tile(job.rows, first).keys, _tile(job.rows, end - 1).keys
    rows = (bottom[0] - top[0]) // job.dilation + bottom[1]
    return image, task % job.heads, first, end, (top[0], rows)


@inline
def _tile(axis, index):
    row = axis.tiles + 5 * index
    return Tile((row[0], row[1]), (row[2], row[3]), row[4], axis.starts + index * LANES)


@inline
def _same_keys(axis, index):
    """Whether a tile has the keys of the one before it, as within a fixed window."""
    row = axis.tiles + 5 * index
    return 0 < index < axis.tile_count and row[2] == row[-3] and row[3] == row[-2]


@inline
def _keys_in_strip(job, band, y, x):
    return (y.keys[0] - band[0]) // job.dilation * x.keys[1] * job.padded, y.keys[1] * x.keys[1]


@inline
def _load_strip(job, image, head, band, column):
    """Returns whether the strip is a new one."""
    x = _tile(job.columns, column)
    for j in range(x.keys[1]):
        store(job.masks + j * LANES, _mask(x, j, job.window))
    if _same_keys(job.columns, column):
        return False
    at = (image, head, band, x.keys, job.dilation)
    gather(job.k, at, job.keys, x.keys[1], job.size, job.padded)
    gather(job.v, at, job.values, x.keys[1], job.size, job.padded)
    return True


@inline
def _mask(tile, key, window):
    """-1 in the lanes that don't see this row or column of the tile's keys, and 0 in the rest."""
    step = key - load(tile.starts)
    return where(step < 0, -1, where(step < window, splat(step, 0), -1))


@inline
def _bias_place(job, y, x, i, j):
    place = (y.place + TILE - 1 - i) * job.side + x.place + TILE - 1 - j
    return place * (LANES if job.side else 0)


@inline
def _softmax(job, at, y, x, start, count):
    """Leaves e^(logit - peak) in `job.weights`, and returns the peak and the weights' total."""
    _compare(job, job.q, at, job.queries, job.keys + start, count, job.weights)
    bias, peak = job.bias + at[1] * job.side**2 * LANES, splat(job.bias, -math.inf)
    for i in range(y.keys[1]):
        row, mask = job.weights + i * x.keys[1] * LANES, _mask(y, i, job.window)
        for j in range(x.keys[1]):
            logit = load(row + j * LANES) * job.scale + load(bias + _bias_place(job, y, x, i, j))
            logit = where(mask + load(job.masks + j * LANES) < 0, -math.inf, logit)
            store(row + j * LANES, logit)
            peak = where(peak < logit, logit, peak)
    total = splat(peak, 0)
    for key in range(0, count * LANES, LANES):
        weight = exp(load(job.weights + key) - peak)
        store(job.weights + key, weight)
        total += weight
    return peak, total


@inline
def _compare(job, source, at, tile, strip, count, products):
    """Reads a tile of `source`, and multiplies it with each of `count` rows of a strip."""
    if at[2][1] * at[3][1] < LANES:
        fill(tile, LANES * job.padded, 0)
    gather(source, at, tile, TILE, job.size, job.padded)
    for channel in range(0, job.size, LANES):
        transpose(job.lanes + channel * LANES, LANES, tile + channel, job.padded)
    shape = (count, LANES, job.size)
    multiply((products, LANES), (strip, job.padded, 1), (job.lanes, LANES), shape, False)


@inline
def _mix(job, strip, weights, count, factor, target, at):
    """Writes a tile of `target`: `factor` times the weighted sum of `count` rows of a strip."""
    shape = (job.size, LANES, count)
    multiply((job.lanes, LANES), (strip, 1, job.padded), (weights, LANES), shape, False)
    for channel in range(0, job.size * LANES, LANES):
        store(job.lanes + channel, load(job.lanes + channel) * factor)
    for channel in range(0, job.size, LANES):
        transpose(job.queries + channel, job.padded, job.lanes + channel * LANES, LANES)
    scatter(target, at, job.queries, TILE, job.size, job.padded, False)
