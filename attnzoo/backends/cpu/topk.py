"""`topk_attention`: a tile of queries meets all the keys in reach, and each goes on with its best.

A task is one head of one band of rows. For each column of tiles it copies the keys in reach to a
dense *strip*, in which those of one tile, its *halo*, are consecutive. A bit for each key of the
halo says which a query kept, so the backward pass touches no others.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.precision import wide_dtype
from ..custom_op import dense_heads
from ..sparse_op import Call, topk_operator
from .backend import CPU
from .launch import Kernel, Scratch, new, strided, sum_in_order
from .product import multiply
from .selection import WORD, cutoff, list_bits, write_bits
from .simd import (
    LANES,
    fill,
    function,
    inline,
    load,
    load_first,
    prefetch_run,
    splat,
    store,
    store_first,
    transpose,
    where,
    whole_vectors,
)
from .slots import (
    close,
    head_at,
    logit_gradients,
    mix,
    new_slots,
    read_row,
    softmax,
    spread,
    weigh,
)

SIDE = 4  # SIDE × SIDE queries fill the lanes of a vector
BAND = 32  # the fewest rows of queries in a task
MARGIN = SIDE - 1  # by which a halo is larger than a window


class Extent(NamedTuple):
    """One axis of the map."""

    length: int
    window: int
    halo: Any  # symbolic while torch.compile asks for the size of the bits
    tiles: int


class TopkJob(NamedTuple):
    q: Any
    k: Any
    v: Any
    rows: Any
    columns: Any
    heads: int
    size: int
    value_size: int
    bands: int
    words: int  # that hold one query's bits
    scale: Any
    keys: Any  # the strip, as a table
    values: Any
    zero_row: int  # the strip's last
    slots: Any


@inline
def _first_key(axis, query, count):
    """Where `count` keys start, if they are the window of `query` and those after it."""
    return max(min(query - axis.window // 2, axis.length - count), 0)


@inline
def _band(job, band):
    """Its first row of queries and their end, then its first row of keys and their number."""
    rows = job.rows
    whole = rows.length // SIDE
    first = whole * band // job.bands * SIDE
    end = whole * (band + 1) // job.bands * SIDE if band + 1 < job.bands else rows.length
    top = _first_key(rows, first, rows.halo)
    return first, end, top, _first_key(rows, end - 1 & -SIDE, rows.halo) + rows.halo - top


@function
def _copy_strip(table, source, size, corner, rows, columns):
    for i in range(rows):
        pixel, row = head_at(source, corner) + i * source[2], table[0] + i * columns * table[1]
        for c in range(0, size, LANES):
            for j in range(columns):
                store(row + (j * table[1] + c), load_first(pixel + (j * source[3] + c), size - c))


@function
def _add_strip(target, table, size, corner, rows, columns):
    """Adds a strip of sums to their map, and clears it."""
    for i in range(rows):
        pixel, row = head_at(target, corner) + i * target[2], table[0] + i * columns * table[1]
        for c in range(0, size, LANES):
            for j in range(columns):
                at, own = pixel + (j * target[3] + c), row + (j * table[1] + c)
                store_first(at, size - c, load_first(at, size - c) + load(own))
                fill(own, LANES, 0)


@inline
def _load_strips(job, corner, rows):
    for table, source, size in ((job.keys, job.k, job.size), (job.values, job.v, job.value_size)):
        _copy_strip(table, source, size, corner, rows, job.columns.halo)
        fill(table[0] + job.zero_row * table[1], table[1], 0)


@function
def _prefetch(maps, size, at):
    """SIDE pixels along a row of each map."""
    for source in maps:
        for j in range(SIDE):
            prefetch_run(head_at(source, at) + j * source[3], 0, size + LANES - 1)


@inline
def _prefetch_next_strip(job, key_maps, query_maps, at, band, left):
    """A row of queries' share of what the next column of tiles will need from memory."""
    image, y, x, head = at
    first, end, top, count = band
    size = max(job.size, job.value_size)
    _prefetch(query_maps, size, (image, y, x + SIDE, head))
    for row in range(
        count * (y - first) // (end - first), count * (y + 1 - first) // (end - first)
    ):
        _prefetch(key_maps, size, (image, top + row, left + job.columns.halo, head))


@inline
def _from_row(table, row):
    return table[0] + row * table[1], table[1]


@inline
def _tile_number(job, image, y, x, head):
    return ((image * job.heads + head) * job.columns.tiles + x // SIDE) * job.rows.tiles + y // SIDE


@inline
def _hidden(axis, starts, key):
    """-1 in the lanes whose window, which begins at `starts`, lacks this row or column."""
    return where(key < starts, -1, where(key - axis.window < starts, splat(starts, 0), -1))


@function
def _logits(job, tile, at, top, left, keys):
    """Fills `tile.logits`, and returns each lane's least and greatest that are above -inf."""
    image, y, x, head = at
    rows, columns, width = job.rows, job.columns, keys[1]
    for lane in range(LANES):
        # Lanes off the map repeat a query on it.
        row = min(y + lane // SIDE, rows.length - 1)
        column = min(x + lane % SIDE, columns.length - 1)
        source = head_at(job.q, (image, row, column, head))
        read_row(tile.queries + lane * width, source, job.size, job.scale)
        tile.starts[lane] = _first_key(rows, row, rows.window) - top
        tile.starts[LANES + lane] = _first_key(columns, column, columns.window) - left
    for c in range(0, width, LANES):
        transpose(tile.lanes + c * LANES, LANES, tile.queries + c, width)
    shape = (rows.halo * columns.halo, LANES, job.size)
    multiply((tile.logits, LANES), (keys[0], width, 1), (tile.lanes, LANES), shape, False)

    for j in range(columns.halo):
        store(tile.masks + j * LANES, _hidden(columns, load(tile.starts + LANES), j))
    low, high = splat(tile.logits, math.inf), splat(tile.logits, -math.inf)
    bias = head_at(tile.bias, (head, y - top + rows.window + 2, x - left + columns.window + 2, 0))
    for i in range(rows.halo):
        mask, line = _hidden(rows, load(tile.starts), i), tile.logits + i * columns.halo * LANES
        least, most = splat(low, math.inf), splat(low, -math.inf)
        for j in range(columns.halo):
            logit = load(line + j * LANES) + load(bias + (-i * tile.bias[2] - j * LANES))
            logit = where(mask + load(tile.masks + j * LANES) < 0, -math.inf, logit)
            store(line + j * LANES, logit)
            most = where(most < logit, logit, most)
            least = where(-math.inf < logit, where(logit < least, logit, least), least)
        low, high = where(least < low, least, low), where(high < most, most, high)
    return low, high


class Tile(NamedTuple):
    """What the forward pass needs to choose keys."""

    bias: Any  # `strided` (heads, rows, columns, 1, LANES): by the place of the first lane
    queries: Any  # (LANES, channels)
    lanes: Any  # (channels, LANES)
    starts: Any  # (2, LANES): the row and column of the halo at which each lane's window starts
    masks: Any  # (the halo's columns, LANES)
    logits: Any  # (the halo's keys in whole words, LANES)


@Kernel
def _attend(task, arguments):
    """`kept` has `step` words for each tile; with a step of 0, it is the thread's own."""
    job, tile, keep, kept, step, out = arguments[0]
    (image, band), head = divmod(task // job.heads, job.bands), task % job.heads
    first, end, strip_top, strip_rows = runs = _band(job, band)
    rows, columns, slots = job.rows, job.columns, job.slots
    fill(tile.logits, job.words * WORD * LANES, -math.inf)
    for x in range(0, columns.length, SIDE):
        left = _first_key(columns, x, columns.halo)
        _load_strips(job, (image, strip_top, left, head), strip_rows)
        for y in range(first, end, SIDE):
            top = _first_key(rows, y, rows.halo)
            start, bits = (
                (top - strip_top) * columns.halo,
                kept + step * _tile_number(job, image, y, x, head),
            )
            low, high = _logits(
                job, tile, (image, y, x, head), top, left, _from_row(job.keys, start)
            )
            bound = cutoff(tile.logits, rows.halo * columns.halo, keep, low, high)
            bound = where(bound < low, low, bound)  # never -inf, which would keep hidden keys
            for word in range(job.words):
                write_bits(bits + word * LANES, tile.logits + word * WORD * LANES, bound)
            values = _from_row(job.values, start)
            for i in range(min(SIDE, end - y)):
                at = (image, y + i, x, head)
                _prefetch_next_strip(job, (job.k, job.v), (job.q, out), at, runs, left)
                for j in range(min(SIDE, columns.length - x)):
                    lane = i * SIDE + j
                    count = list_bits(slots.rows, bits + lane, job.words)
                    for s in range(count):
                        slots.weights[s] = tile.logits[slots.rows[s] * LANES + lane]
                    close(slots, count, job.zero_row - start)
                    softmax(slots.weights, count)
                    target = head_at(out, (image, y + i, x + j, head))
                    mix(target, job.value_size, slots.weights, values, slots.rows, count, 1)


@Kernel
def _differentiate(task, arguments):
    """Every other band, from `parity` on: those share no key. Each task has a table in `dbias`."""
    job, parity, kept, (bias, dbias, places), (dout, dq, dk, dv), (dkeys, dvalues) = arguments[0]
    image, band = divmod(task // job.heads, (job.bands + 1 - parity) // 2)
    head, band = task % job.heads, 2 * band + parity
    first, end, strip_top, strip_rows = runs = _band(job, band)
    rows, columns, slots = job.rows, job.columns, job.slots
    side = 2 * columns.window - 1
    entries = (2 * rows.window - 1) * side
    bias, dbias = (
        bias + head * entries,
        dbias + ((image * job.bands + band) * job.heads + head) * entries,
    )
    for key in range(rows.halo * columns.halo):
        places[key] = key // columns.halo * side + key % columns.halo
    fill(dkeys[0], job.zero_row * dkeys[1], 0)
    fill(dvalues[0], job.zero_row * dvalues[1], 0)
    for x in range(0, columns.length, SIDE):
        left = _first_key(columns, x, columns.halo)
        corner = (image, strip_top, left, head)
        _load_strips(job, corner, strip_rows)
        for y in range(first, end):
            at = (image, y, x, head)
            _prefetch_next_strip(job, (job.k, job.v, dk, dv), (job.q, dout, dq), at, runs, left)
            top = _first_key(rows, y & -SIDE, rows.halo)
            start = (top - strip_top) * columns.halo
            keys, values = _from_row(job.keys, start), _from_row(job.values, start)
            bits = kept + (
                _tile_number(job, image, y, x, head) * job.words * LANES + y % SIDE * SIDE
            )
            for j in range(min(SIDE, columns.length - x)):
                at, count = (image, y, x + j, head), list_bits(slots.rows, bits + j, job.words)
                own = (y - top + rows.window - 1) * side + x + j - left + columns.window - 1
                for s in range(count):
                    slots.weights[s] = bias[own - places[slots.rows[s]]]
                close(slots, count, job.zero_row - start)
                read_row(slots.query, head_at(job.q, at), job.size, job.scale)
                read_row(slots.dout, head_at(dout, at), job.value_size, 1)
                weigh(slots, count, keys)
                logit_gradients(slots, count, values)
                mix(head_at(dq, at), job.size, slots.dlogits, keys, slots.rows, count, job.scale)
                spread(_from_row(dkeys, start), slots.rows, slots.dlogits, count, slots.query)
                spread(_from_row(dvalues, start), slots.rows, slots.weights, count, slots.dout)
                for s in range(count):
                    dbias[own - places[slots.rows[s]]] += slots.dlogits[s]
        _add_strip(dk, dkeys, job.size, corner, strip_rows, columns.halo)
        _add_strip(dv, dvalues, job.value_size, corner, strip_rows, columns.halo)


def _extents(call: Call) -> list[Extent]:
    return [
        Extent(length, window, torch.sym_min(window + MARGIN, length), (length + MARGIN) // SIDE)
        for length, window in zip(call.q.shape[1:3], call.choice, strict=False)
    ]


def _words(rows: Extent, columns: Extent) -> int:
    return (rows.halo * columns.halo + WORD - 1) // WORD


def _kept_size(call: Call) -> int:
    rows, columns = _extents(call)
    tiles = call.q.shape[0] * call.q.shape[3] * rows.tiles * columns.tiles
    return tiles * _words(rows, columns) * LANES


def _job(call: Call) -> TopkJob:
    dtype, (rows, columns) = wide_dtype(call.q), _extents(call)
    sizes = call.q.shape[4], call.v.shape[4]
    # Bands as tall as a halo share keys only with their neighbours.
    bands = max(rows.length // SIDE // -(-max(BAND, rows.halo) // SIDE), 1)
    tallest = -(-rows.tiles // bands) * SIDE + SIDE
    zero_row = min(tallest + rows.halo, rows.length) * columns.halo
    q, k, v = (strided(dense_heads(x.to(dtype))) for x in call[:3])
    keys, values = ((Scratch((zero_row + 1) * n, dtype), n) for n in map(whole_vectors, sizes))
    return TopkJob(
        q,
        k,
        v,
        rows,
        columns,
        call.q.shape[3],
        *sizes,
        bands,
        _words(rows, columns),
        float(call.scale),
        keys,
        values,
        zero_row,
        new_slots(rows.halo * columns.halo, *sizes, dtype),
    )


def _bias(call: Call) -> Tensor:
    dtype, sides = wide_dtype(call.q), [2 * window - 1 for window in call.choice[:2]]
    if call.bias is None:
        return call.q.new_zeros(call.q.shape[3], *sides, dtype=dtype)
    return call.bias.to(dtype).contiguous()


def _forward(call: Call, kept: Tensor) -> Tensor:
    job, bias = _job(call), _bias(call)
    by_lane = F.pad(bias, (MARGIN, 2 * MARGIN) * 2).unfold(1, SIDE, 1).unfold(2, SIDE, 1)
    by_lane = by_lane.flatten(3)[:, :, :, None].contiguous()
    vectors = job.keys[1], job.keys[1], 2, job.columns.halo, job.words * WORD
    tile = Tile(strided(by_lane), *(Scratch(n * LANES, bias.dtype) for n in vectors))
    out, step = new(bias, *call.out_shape), job.words * LANES
    bits = (kept, step) if kept.numel() else (Scratch(step, torch.int64), 0)
    keep = min(call.choice[2], job.words * WORD)
    _attend(len(out) * job.bands * job.heads, job, tile, keep, *bits, strided(out))
    return out


def _backward(call: Call, kept: Tensor, dout: Tensor) -> tuple[Tensor | None, ...]:
    job, bias = _job(call), _bias(call)
    dq, dk, dv = (new(bias, *x.shape) for x in call[:3])
    maps = tuple(map(strided, (dense_heads(dout.to(bias.dtype)), dq, dk.zero_(), dv.zero_())))
    tables = bias.new_zeros(len(dq) * job.bands, *bias.shape)
    biases = bias, tables, Scratch(job.words * WORD, torch.int64)
    for parity in range(2):
        tasks = len(dq) * len(range(parity, job.bands, 2)) * job.heads
        _differentiate(tasks, job, parity, kept, biases, maps, (job.keys, job.values))
    return dq, dk, dv, None if call.bias is None else sum_in_order(tables, bias.shape[2])


CPU.kernel("pruned_attention")(topk_operator("cpu", _forward, _backward, _kept_size))
