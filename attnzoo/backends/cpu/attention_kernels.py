"""Attention with one query in each lane, so that no softmax ever sums across a vector."""

import math
from typing import Any, NamedTuple

from .elementary import exp
from .launch import Kernel
from .patches import gather, prefetch_rows, read_lanes, scatter, write_lanes
from .product import multiply
from .simd import (
    LANES,
    add_to,
    fill,
    inline,
    load,
    splat,
    store,
    transpose,
    where,
)
from .strips import (
    flush_strip,
    hidden_lanes,
    keys_in_strip,
    load_strip,
    slot_of,
    task_place,
    tile_at,
)
from .tile_layout import TILE


class AttentionJob(NamedTuple):
    """What both passes take. A map is `strided`, and (B, H, W, heads, head_dim)."""

    q: Any
    k: Any
    v: Any
    rows: Any
    columns: Any
    bands: Any
    band_count: int
    widest: int  # the most columns in a strip
    heads: int
    size: int  # of a head
    padded: int  # `size` in whole vectors
    dilation: int
    lead: int  # how many columns after its queries a tile prefetches keys, or 0 for no prefetch
    scale: Any
    bias: Any  # (heads, rows, side, LANES): for each place of a tile's first query, all its lanes
    side: int  # 0 without a bias, when `bias` is one vector of zeros
    bias_size: int  # of one head
    keys: Any  # the strip: (keys, padded)
    values: Any
    queries: Any  # the tile: (LANES, padded)
    lanes: Any  # a tile transposed: (padded, LANES)
    weights: Any  # (the tile's keys, LANES)
    masks: Any  # (the tile's key columns, LANES)


class Branch(NamedTuple):
    """TEA's second attention, to a few pooled keys, which the forward pass can add in."""

    cells: int
    gain: float  # of the first attention; the second one's is in its values
    keys: Any  # (B, heads, cells, size), times the scale
    values: Any
    weights: Any  # (cells, LANES)
    result: Any  # (size, LANES)


@Kernel
def forward(task, arguments):
    job, branch, out, peaks, totals = arguments[0]
    image, head, first, end, band = task_place(job, task)
    for column in range(job.columns.tile_count):
        x = tile_at(job.columns, column)
        load_strip(job, image, head, band, column)
        for row in range(first, end):
            y = tile_at(job.rows, row)
            start, count = keys_in_strip(job, band, y, x)
            at = (image, head, y.queries, x.queries, job.dilation)
            ahead = ((job.q, out), (job.k, job.v), band, row - first, end - first)
            peak, total = _softmax(job, at, y, x, start, count, ahead)
            share = _attend_branch(job, branch, image, head) if branch.cells else total
            _mix(job, job.values + start, job.weights, count, branch.gain / total)
            if branch.cells:
                for channel in range(0, job.size * LANES, LANES):
                    add_to(job.lanes + channel, load(branch.result + channel) * share)
            _write_tile(job, out, at)
            write_lanes(peaks, at, peak, job.lanes)
            write_lanes(totals, at, total, job.lanes)


@Kernel
def backward(task, arguments):
    """Adds to `dk` and `dv`, and to the task's own table in `dbias`."""
    job, (dout, dlse), (dq, dk, dv), (dbias, entries, bias_index), scratch = arguments[0]
    dkeys, dvalues, dtile, dlogits, dtable = scratch
    image, head, first, end, band = task_place(job, task)
    size, padded = job.size, job.padded
    fill(dtable, job.bias_size, 0)
    fill(dkeys, band[1] * job.widest * padded, 0)
    fill(dvalues, band[1] * job.widest * padded, 0)
    for column in range(job.columns.tile_count):
        x = tile_at(job.columns, column)
        load_strip(job, image, head, band, column)
        for row in range(first, end):
            y = tile_at(job.rows, row)
            start, count = keys_in_strip(job, band, y, x)
            at = (image, head, y.queries, x.queries, job.dilation)
            ahead = ((job.q, dout, dq), (job.k, job.v, dk, dv), band, row - first, end - first)
            total = _softmax(job, at, y, x, start, count, ahead)[1]
            share = where(splat(total, 0) < total, 1 / total, 0)
            _compare(job, dout, at, dtile, job.values + start, count, dlogits)
            mean = splat(share, 0)
            for key in range(0, count * LANES, LANES):
                mean += load(job.weights + key) * load(dlogits + key)
            mean = mean * share - read_lanes(dlse, at, job.lanes)
            for i in range(y.keys[1]):
                for j in range(x.keys[1]):
                    key = (i * x.keys[1] + slot_of(x, j)) * LANES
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
            _mix(job, job.keys + start, dlogits, count, splat(share, 1))
            _write_tile(job, dq, at)
        flush_strip(job, image, head, band, column, (dk, dv), (dkeys, dvalues))
    for i in range(job.bias_size):
        dbias[task * entries + bias_index[i]] += dtable[i]


@inline
def _bias_place(job, y, x, i, j):
    place = (y.place + TILE - 1 - i) * job.side + x.place + TILE - 1 - j
    return place * (LANES if job.side else 0)


@inline
def _softmax(job, at, y, x, start, count, ahead):
    """Leaves e^(logit - peak) in `job.weights`, and returns the peak and the weights' total."""
    _compare(job, job.q, at, job.queries, job.keys + start, count, job.weights)
    bias, peak = job.bias + at[1] * job.bias_size, splat(job.bias, -math.inf)
    for i in range(y.keys[1]):
        row, mask = job.weights + i * x.keys[1] * LANES, hidden_lanes(y, i, job.rows.window)
        for j in range(x.keys[1]):
            key = row + slot_of(x, j) * LANES
            logit = load(key) * job.scale + load(bias + _bias_place(job, y, x, i, j))
            logit = where(mask + load(job.masks + j * LANES) < 0, -math.inf, logit)
            store(key, logit)
            peak = where(peak < logit, logit, peak)
    peak, total = finite_peak(peak), splat(peak, 0)
    for part in range(TILE):
        if job.lead:
            _prefetch(job, at, ahead, part)
        first, end = count * part // TILE, count * (part + 1) // TILE
        total += exponentiate(job.weights + first * LANES, end - first, LANES, peak)
    return peak, total


@inline
def finite_peak(peak):
    """A lane without a query may see nothing but a bias of -inf, and must not spread NaN."""
    return where(splat(peak, -math.inf) < peak, peak, 0)


@inline
def exponentiate(logits, count, step, peak):
    """Turns `count` vectors into e^(logit - peak), and returns their sum."""
    total = splat(peak, 0)
    for key in range(count):
        weight = exp(load(logits + key * step) - peak)
        store(logits + key * step, weight)
        total += weight
    return total


@inline
def _prefetch(job, at, ahead, part):
    """One of TILE parts of this tile's share in what the next strip will need from memory."""
    query_maps, key_maps, band, tile, tiles = ahead
    prefetch_rows(query_maps, at, (part, part + 1), TILE, job.size)
    done, parts = tile * TILE + part, tiles * TILE
    rows = (band[1] * done // parts, band[1] * (done + 1) // parts)
    prefetch_rows(key_maps, (at[0], at[1], band, at[3], at[4]), rows, job.lead, job.size)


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
def _mix(job, strip, weights, count, factor):
    """Leaves in `job.lanes`: `factor` times the weighted sum of `count` rows of a strip."""
    shape = (job.size, LANES, count)
    multiply((job.lanes, LANES), (strip, 1, job.padded), (weights, LANES), shape, False)
    for channel in range(0, job.size * LANES, LANES):
        store(job.lanes + channel, load(job.lanes + channel) * factor)


@inline
def _attend_branch(job, branch, image, head):
    """Fills `branch.result` for the queries in `job.lanes`, and returns its missing factor."""
    count, size, weights = branch.cells, job.size, (branch.weights, LANES)
    first, peak = (image * job.heads + head) * count * size, splat(job.lanes, -math.inf)
    keys, values = (branch.keys + first, size, 1), (branch.values + first, 1, size)
    multiply(weights, keys, (job.lanes, LANES), (count, LANES, size), False)
    for key in range(0, count * LANES, LANES):
        logit = load(branch.weights + key)
        peak = where(peak < logit, logit, peak)
    total = exponentiate(branch.weights, count, LANES, peak)
    multiply((branch.result, LANES), values, weights, (size, LANES, count), False)
    return 1 / total


@inline
def _write_tile(job, target, at):
    """From `job.lanes`."""
    for channel in range(0, job.size, LANES):
        transpose(job.queries + channel, job.padded, job.lanes + channel * LANES, LANES)
    scatter(target, at, job.queries, TILE, job.size, job.padded, False)
