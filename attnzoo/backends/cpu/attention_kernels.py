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
from .strips import flush_strip, hidden_lanes, keys_in_strip, load_strip, task_place, tile_at
from .tile_layout import TILE


class AttentionJob(NamedTuple):
    """What both passes take. q, k and v are each a `HeadMap`."""

    q: Any
    k: Any
    v: Any
    rows: Any
    columns: Any
    bands: Any
    band_count: int
    widest: int  # the most columns in a strip
    heads: int
    masked: bool
    shared: bool
    ahead: int  # these three as in `TileLayout`, but 0 here for no prefetch
    scale: Any
    bias: Any  # (heads, places, LANES), or without a bias one vector of zeros
    bias_size: int  # of one head
    keys: Any  # the strip: (keys, padded)
    values: Any
    queries: Any  # the tile: (LANES, padded)
    lanes: Any  # a tile transposed: (padded, LANES)
    weights: Any  # (the tile's keys, LANES)
    masks: Any  # (the strip's slots, LANES)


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
            at = (image, head, y.queries, x.queries, (job.rows.dilation, job.columns.dilation))
            ahead = ((job.q, out), (job.k, job.v), band, row - first, end - first)
            peak, total = _softmax(job, at, y, x, start, count, ahead)
            share = _attend_branch(job, branch, image, head) if branch.cells else total
            values = job.values + start * job.v.padded
            _mix(job, job.v, values, job.weights, count, branch.gain / total)
            if branch.cells:
                for channel in range(0, out.size * LANES, LANES):
                    add_to(job.lanes + channel, load(branch.result + channel) * share)
            _write_tile(job, out, at)
            write_lanes(peaks, at, peak, job.lanes)
            write_lanes(totals, at, total, job.lanes)


@Kernel
def backward(task, arguments):
    """Fills `dq`, `dk` and `dv`, and adds to the task's own table in `dbias`."""
    job, (dout, dlse), (dq, dk, dv), (dbias, entries, bias_index), scratch = arguments[0]
    dkeys, dvalues, dtile, dlogits, dtable = scratch
    image, head, first, end, band = task_place(job, task)
    fill(dtable, job.bias_size, 0)
    fill(dkeys, band[1] * job.widest * dk.padded, 0)
    fill(dvalues, band[1] * job.widest * dv.padded, 0)
    for column in range(job.columns.tile_count):
        x = tile_at(job.columns, column)
        load_strip(job, image, head, band, column)
        for row in range(first, end):
            y = tile_at(job.rows, row)
            start, count = keys_in_strip(job, band, y, x)
            at = (image, head, y.queries, x.queries, (job.rows.dilation, job.columns.dilation))
            ahead = ((job.q, dout, dq), (job.k, job.v, dk, dv), band, row - first, end - first)
            total = _softmax(job, at, y, x, start, count, ahead)[1]
            share = where(splat(total, 0) < total, 1 / total, 0)
            _compare(job, dout, at, dtile, job.values + start * dv.padded, count, dlogits)
            mean = splat(share, 0)
            for key in range(0, count * LANES, LANES):
                mean += load(job.weights + key) * load(dlogits + key)
            mean = mean * share - read_lanes(dlse, at, job.lanes)
            for i in range(y.keys[1]):
                table = dtable + y.places[i]
                for slot in range(x.keys[1]):
                    key = (i * x.keys[1] + slot) * LANES
                    weight = load(job.weights + key) * share
                    dlogit = weight * (load(dlogits + key) - mean)
                    store(job.weights + key, weight)
                    store(dlogits + key, dlogit * job.scale)
                    if job.bias_size:
                        add_to(table + x.places[slot], dlogit)
            _spread(dv, dvalues + start * dv.padded, job.weights, dtile, count)
            _spread(dk, dkeys + start * dk.padded, dlogits, job.queries, count)
            _mix(job, dq, job.keys + start * dk.padded, dlogits, count, splat(share, 1))
            _write_tile(job, dq, at)
        flush_strip(job, image, head, band, column, (dk, dv), (dkeys, dvalues))
    for i in range(job.bias_size):
        dbias[task * entries + bias_index[i]] += dtable[i]


@inline
def _softmax(job, at, y, x, start, count, ahead):
    """Leaves e^(logit - peak) in `job.weights`, and returns the peak and the weights' total."""
    _compare(job, job.q, at, job.queries, job.keys + start * job.k.padded, count, job.weights)
    peak = splat(job.bias, -math.inf)
    for i in range(y.keys[1]):
        row, mask = job.weights + i * x.keys[1] * LANES, hidden_lanes(y, i, job.rows.window)
        bias = job.bias + (at[1] * job.bias_size + y.places[i])
        for slot in range(x.keys[1]):
            logit = load(row + slot * LANES) * job.scale + load(bias + x.places[slot])
            if job.masked:
                logit = where(mask + load(job.masks + slot * LANES) < 0, -math.inf, logit)
            store(row + slot * LANES, logit)
            peak = where(peak < logit, logit, peak)
    peak, total = finite_peak(peak), splat(peak, 0)
    for part in range(TILE):
        if job.ahead:
            _prefetch(job, at, x, ahead, part)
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
def _prefetch(job, at, x, ahead, part):
    """One of TILE parts of this tile's share in what the next strip will need from memory."""
    query_maps, key_maps, band, tile, tiles = ahead
    image, head, rows, columns, dilation = at
    next_queries = (columns[0] + TILE * dilation[1], TILE)
    prefetch_rows(query_maps, (image, head, rows, next_queries, dilation), part, part + 1)
    done, parts = tile * TILE + part, tiles * TILE
    first, end = band[1] * done // parts, band[1] * (done + 1) // parts
    prefetch_rows(key_maps, (image, head, band, (x.next_key, job.ahead), dilation), first, end)


@inline
def _compare(job, source, at, tile, strip, count, products):
    """Reads a tile of `source`, and multiplies it with each of `count` rows of a strip."""
    if at[2][1] * at[3][1] < LANES:
        fill(tile, LANES * source.padded, 0)
    gather(source, at, tile, TILE)
    for channel in range(0, source.size, LANES):
        transpose(job.lanes + channel * LANES, LANES, tile + channel, source.padded)
    shape = (count, LANES, source.size)
    multiply((products, LANES), (strip, source.padded, 1), (job.lanes, LANES), shape, False)


@inline
def _mix(job, like, strip, weights, count, factor):
    """Leaves in `job.lanes`: `factor` times the weighted sum of `count` rows of a strip."""
    shape = (like.size, LANES, count)
    multiply((job.lanes, LANES), (strip, 1, like.padded), (weights, LANES), shape, False)
    for channel in range(0, like.size * LANES, LANES):
        store(job.lanes + channel, load(job.lanes + channel) * factor)


@inline
def _spread(like, strip, weights, tile, count):
    """Adds to each of `count` rows of a strip its weighted sum of a tile's rows."""
    shape = (count, like.size, LANES)
    multiply((strip, like.padded), (weights, LANES, 1), (tile, like.padded), shape, True)


@inline
def _attend_branch(job, branch, image, head):
    """Fills `branch.result` for the queries in `job.lanes`, and returns its missing factor."""
    count, size, weights = branch.cells, job.q.size, (branch.weights, LANES)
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
    for channel in range(0, target.size, LANES):
        transpose(job.queries + channel, target.padded, job.lanes + channel * LANES, LANES)
    scatter(target, at, job.queries, TILE, False)
