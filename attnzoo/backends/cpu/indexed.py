"""`indexed_attention`, one query at a time."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.precision import wide_dtype
from ..custom_op import dense_heads
from ..sparse_op import Call, indexed_operator
from .backend import CPU
from .launch import Kernel, new, strided
from .simd import LANES, inline, load, prefetch_run, store_first, whole_vectors
from .slots import close, head_at, logit_gradients, mix, new_slots, read_row, spread, weigh


class IndexedJob(NamedTuple):
    q: Any
    keys: Any  # see `_tables`
    values: Any
    listed: Any  # the index for each head: `strided`, then the step between slots
    bias: Any  # likewise
    height: int
    width: int
    heads: int
    size: int
    value_size: int
    slot_count: int
    pixels: int  # in the map of keys
    scale: Any
    slots: Any


@inline
def _table(job, tables, image, head, size):
    width = whole_vectors(size)
    return tables + (image * job.heads + head) * (job.pixels + 1) * width, width


@inline
def _row_of_queries(job, task):
    """A task's image, row and head, and its keys and values. Neighbouring tasks share those."""
    image, head = divmod(task // job.height, job.heads)
    keys = _table(job, job.keys, image, head, job.size)
    values = _table(job, job.values, image, head, job.value_size)
    return image, task % job.height, head, keys, values


@inline
def _weigh(job, at, keys, values):
    slots, listed, bias = job.slots, head_at(job.listed, at), head_at(job.bias, at)
    for s in range(job.slot_count):
        row = listed[s * job.listed[5]]
        filled = (row >= 0) & (row < job.pixels)
        slots.rows[s] = row = row if filled else job.pixels
        slots.weights[s] = bias[s * job.bias[5]] if filled else -math.inf
        prefetch_run(values[0] + row * values[1], 0, values[1])
    close(slots, job.slot_count, job.pixels)
    read_row(slots.query, head_at(job.q, at), job.size, job.scale)
    weigh(slots, job.slot_count, keys)


@Kernel
def _attend(task, arguments):
    job, out = arguments[0]
    image, y, head, keys, values = _row_of_queries(job, task)
    for x in range(job.width):
        at, slots = (image, y, x, head), job.slots
        _weigh(job, at, keys, values)
        mix(head_at(out, at), job.value_size, slots.weights, values, slots.rows, job.slot_count, 1)


@Kernel
def _query_gradients(task, arguments):
    """Writes dq, and each slot's weight and the gradient of its logit."""
    job, dout, dq, weights, dlogits = arguments[0]
    image, y, head, keys, values = _row_of_queries(job, task)
    for x in range(job.width):
        at, slots = (image, y, x, head), job.slots
        _weigh(job, at, keys, values)
        read_row(slots.dout, head_at(dout, at), job.value_size, 1)
        logit_gradients(slots, job.slot_count, values)
        mix(head_at(dq, at), job.size, slots.dlogits, keys, slots.rows, job.slot_count, job.scale)
        for s in range(0, job.slot_count, LANES):
            store_first(head_at(weights, at) + s, job.slot_count - s, load(slots.weights + s))
            store_first(head_at(dlogits, at) + s, job.slot_count - s, load(slots.dlogits + s))


@Kernel
def _key_gradients(task, arguments):
    """A task owns a range of one head's keys, and adds to each in the order of the queries."""
    job, parts, source, size, factor, weights, sums = arguments[0]
    (image, head), part, slots = divmod(task // parts, job.heads), task % parts, job.slots
    first, end = job.pixels * part // parts, job.pixels * (part + 1) // parts
    table, row = _table(job, sums, image, head, size), slots.query
    for y in range(job.height):
        for x in range(job.width):
            at, count = (image, y, x, head), 0
            listed, own = head_at(job.listed, at), head_at(weights, at)
            for s in range(job.slot_count):
                key = listed[s * job.listed[5]]
                slots.rows[count], slots.weights[count] = key, own[s]
                count += (key >= first) & (key < end)
            if count:
                read_row(row, head_at(source, at), size, factor)
                spread(table, slots.rows, slots.weights, count, row)


def _tables(like: Tensor) -> tuple[Tensor, Tensor]:
    """Zeros for a table of each image and head, with one more row, and the map within them."""
    batch, height, width, heads, size = like.shape
    shape = batch, heads, height * width + 1, whole_vectors(size)
    tables = new(like.new_empty(0, dtype=wide_dtype(like)), *shape).zero_()
    return tables, tables[:, :, :-1, :size].unflatten(2, (height, width)).permute(0, 2, 3, 1, 4)


def _as_tables(x: Tensor) -> Tensor:
    tables, inside = _tables(x)
    inside.copy_(x)
    return tables


def _job(call: Call) -> IndexedJob:
    q = dense_heads(call.q.to(wide_dtype(call.q)))
    bias = q.new_zeros(()) if call.bias is None else call.bias.to(q.dtype)
    height, width, heads = q.shape[1:4]
    sizes, count = (q.shape[4], call.v.shape[4]), call.listed.shape[4]
    listed, bias = (x.expand(*q.shape[:4], count) for x in (call.listed.long(), bias))
    return IndexedJob(
        strided(q),
        _as_tables(call.k),
        _as_tables(call.v),
        (listed, *listed.stride()),
        (bias, *bias.stride()),
        height,
        width,
        heads,
        *sizes,
        count,
        pixels=call.k.shape[1] * call.k.shape[2],
        scale=float(call.scale),
        slots=new_slots(count, max(sizes), sizes[1], q.dtype),
    )


def _forward(call: Call, _: Tensor) -> Tensor:
    job = _job(call)
    out = new(job.keys, *call.out_shape)
    _attend(len(out) * job.heads * job.height, job, strided(out))
    return out


def _backward(call: Call, _: Tensor, dout: Tensor) -> tuple[Tensor | None, ...]:
    job, shape = _job(call), call.q.shape
    dout, maps = dense_heads(dout.to(job.keys.dtype)), len(dout) * job.heads
    dq, weights, dlogits = (
        new(dout, *shape[:4], n) for n in (job.size, job.slot_count, job.slot_count)
    )
    _query_gradients(maps * job.height, job, *map(strided, (dout, dq, weights, dlogits)))
    (dkeys, dk), (dvalues, dv) = _tables(call.k), _tables(call.v)
    parts = -(-torch.get_num_threads() // maps)  # no sum's order depends on it
    _key_gradients(maps * parts, job, parts, job.q, job.size, job.scale, strided(dlogits), dkeys)
    _key_gradients(
        maps * parts, job, parts, strided(dout), job.value_size, 1.0, strided(weights), dvalues
    )
    return dq, dk, dv, None if call.bias is None else dlogits


CPU.kernel("listed_attention")(indexed_operator("cpu", _forward, _backward))
