"""One query's attention to a list of keys, with its channels in the lanes.

A *table* is (pointer, width): dense rows of whole vectors, padded with zeros. A *slot* holds a row
number. Slots are read LANES at a time, so `close` fills the last group with a row of zeros.
"""

import math
from typing import Any, NamedTuple

import torch
from numba.core import cgutils
from numba.extending import intrinsic

from .elementary import exp
from .launch import Scratch
from .simd import (
    FUSE,
    LANES,
    Vector,
    add_to,
    inline,
    lane_max,
    lane_sum,
    load,
    load_first,
    shuffle,
    splat,
    store,
    store_first,
    vector_at,
    where,
)


class Slots(NamedTuple):
    """A thread's memory for one query."""

    rows: Any
    weights: Any  # first the biases, then the logits, then their softmax
    dlogits: Any
    query: Any  # times the scale
    dout: Any


def new_slots(most: int, size: int, value_size: int, dtype: torch.dtype) -> Slots:
    sizes = (most + LANES, most + LANES, size, value_size)
    return Slots(Scratch(most + LANES, torch.int64), *(Scratch(n, dtype) for n in sizes))


@inline
def head_at(source, at):
    """In a `strided` map, the channels at (image, row, column, head)."""
    return source[0] + (
        at[0] * source[1] + at[1] * source[2] + at[2] * source[3] + at[3] * source[4]
    )


@inline
def read_row(row, source, size, factor):
    for c in range(0, size, LANES):
        store(row + c, load_first(source + c, size - c) * factor)


@inline
def close(slots, count, zero_row):
    store(slots.rows + count, splat(slots.rows, zero_row))
    store(slots.weights + count, splat(slots.weights, -math.inf))


@intrinsic
def _dots(_, row, table, rows):
    """The product of `row` with each of the LANES `rows` of a table."""

    def emit(context, builder, signature, args):
        element = context.get_value_type(row.dtype)
        data, width = cgutils.unpack_tuple(builder, args[1])
        numbers = [builder.load(builder.gep(args[2], [width.type(i)])) for i in range(LANES)]
        starts = [builder.mul(number, width) for number in numbers]

        def products(channel):
            own, other = (builder.gep(pointer, [channel]) for pointer in (args[0], data))
            at = [own, *(builder.gep(other, [start]) for start in starts)]
            left, *right = (builder.load(vector_at(builder, x, element), align=1) for x in at)
            return [builder.fmul(left, vector, flags=FUSE) for vector in right]

        sums = [cgutils.alloca_once_value(builder, x) for x in products(width.type(0))]
        step = width.type(LANES)
        with cgutils.for_range_slice(builder, step, width, step) as (channel, _):
            for total, term in zip(sums, products(channel), strict=True):
                builder.store(builder.fadd(builder.load(total), term, flags=FUSE), total)
        # Each round adds neighbouring lanes, and joins two vectors into one.
        vectors = [builder.load(total) for total in sums]
        halves = [list(range(first, 2 * LANES, 2)) for first in (0, 1)]
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [builder.fadd(*(shuffle(builder, *x, h) for h in halves)) for x in pairs]
        return vectors[0]

    return Vector(row.dtype)(row, table, rows), emit


@inline
def weigh(slots, count, keys):
    """From the biases to the softmax."""
    for s in range(0, count, LANES):
        add_to(slots.weights + s, _dots(slots.query, keys, slots.rows + s))
    softmax(slots.weights, count)


@inline
def softmax(logits, count):
    """In place. Gives zeros if all are -inf."""
    peaks, totals = splat(logits, -math.inf), splat(logits, 0)
    for s in range(0, count, LANES):
        peaks = where(peaks < load(logits + s), load(logits + s), peaks)
    peak = lane_max(peaks)
    peaks = splat(logits, peak) if peak > -math.inf else totals
    for s in range(0, count, LANES):
        store(logits + s, exp(load(logits + s) - peaks))
        totals += load(logits + s)
    totals = splat(logits, lane_sum(totals))
    share = 1 / where(totals < 0.5, 1, totals)  # the peak's weight is 1
    for s in range(0, count, LANES):
        store(logits + s, load(logits + s) * share)


@inline
def mix(target, size, weights, table, rows, count, factor):
    """Writes `factor` times the weighted sum of a table's rows."""
    for c in range(0, size, LANES):
        data, width = table[0] + c, table[1]
        first = second = third = fourth = splat(weights, 0)
        for s in range(0, count, 4):
            first += load(data + rows[s] * width) * weights[s]
            second += load(data + rows[s + 1] * width) * weights[s + 1]
            third += load(data + rows[s + 2] * width) * weights[s + 2]
            fourth += load(data + rows[s + 3] * width) * weights[s + 3]
        store_first(target + c, size - c, ((first + second) + (third + fourth)) * factor)


@inline
def spread(table, rows, weights, count, row):
    """Adds `row`, times each slot's weight, to that slot's row of a table."""
    for c in range(0, table[1], LANES):
        data, value = table[0] + c, load(row + c)
        for s in range(count):
            add_to(data + rows[s] * table[1], value * weights[s])


@inline
def logit_gradients(slots, count, values):
    """Fills `slots.dlogits`, from the weights and `slots.dout`."""
    mean = splat(slots.weights, 0)
    for s in range(0, count, LANES):
        store(slots.dlogits + s, _dots(slots.dout, values, slots.rows + s))
        mean += load(slots.dlogits + s) * load(slots.weights + s)
    mean = splat(mean, lane_sum(mean))
    for s in range(0, count, LANES):
        store(slots.dlogits + s, (load(slots.dlogits + s) - mean) * load(slots.weights + s))
