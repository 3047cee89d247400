"""`linear_attention`: one pass sums φ(k)ᵀ·[v, 1] to a *summary*, and one multiplies φ(q) by that.

The last column thus gives each query's denominator. Maps are `strided` (B, pixels, heads, size),
and a task takes its share of one image's pixels in strips.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.linear import EPSILON
from ..custom_op import dense_heads
from ..eager import first_order
from .backend import CPU, why_not_float32
from .elementary import exp
from .launch import Kernel, Scratch, new, share_count, strided, sum_in_order
from .product import STRIP, multiply
from .simd import (
    LANES,
    function,
    inline,
    lane_numbers,
    lane_sum,
    load,
    load_first,
    prefetch,
    splat,
    store,
    store_first,
    where,
    whole_vectors,
)


class FeatureJob(NamedTuple):
    """A pass over the queries or the keys. The strips are (pointer, row step)."""

    x: Any
    batch: int
    pixels: int
    heads: int
    size: int
    value_size: int
    shares: int
    features: Any
    values: Any  # with the last column
    products: Any  # a strip of either width


@inline
def _strips(job, task):
    """A task's image, and the range of its pixels."""
    share, image = divmod(task, job.batch)
    return image, job.pixels * share // job.shares, job.pixels * (share + 1) // job.shares


@inline
def _pixel(x, at, i):
    image, start, head, _ = at
    return x[0] + (image * x[1] + (start + i) * x[2] + head * x[3])


@inline
def _read(x, at, i, c, size):
    """A vector of one head. The same is prefetched for the next strip."""
    prefetch(_pixel(x, at, i + STRIP) + c)
    return load_first(_pixel(x, at, i) + c, size - c)


@inline
def _matrix(job, matrices, number, head, rows, width):
    return matrices + (number * job.heads + head) * rows * width, width


@function
def _read_features(job, at):
    strip, step = job.features
    for c in range(0, job.size, LANES):
        for i in range(at[3]):
            x = _read(job.x, at, i, c, job.size)
            store(strip + (i * step + c), where(x < 0, exp(x), x + 1))


@inline
def _store_with_last(job, i, c, vector, last):
    place = lane_numbers(vector) + (c - job.value_size)
    store(job.values[0] + (i * job.values[1] + c), where(place < 0, vector, last))


@function
def _read_values(job, v, at):
    for c in range(0, job.values[1], LANES):
        for i in range(at[3]):
            _store_with_last(job, i, c, _read(v, at, i, c, job.value_size), 1)


@function
def _add_products(job, sums, task, at):
    """Adds featuresᵀ·values to the task's own sum."""
    target = _matrix(job, sums, task, at[2], job.size, job.values[1])
    shape = (job.size, job.value_size + 1, at[3])
    multiply(target, (job.features[0], 1, job.features[1]), job.values, shape, True)


@function
def _apply(job, summaries, at):
    """Leaves features·summary in `job.products`."""
    summary = _matrix(job, summaries, at[0], at[2], job.size, job.values[1])
    shape = (at[3], job.value_size + 1, job.size)
    multiply(job.products, job.features + (1,), summary, shape, False)


@function
def _write_values(job, target, at, divided):
    for i in range(at[3]):
        row = job.products[0] + i * job.products[1]
        share = 1 / max(row[job.value_size], EPSILON) if divided else 1.0
        for c in range(0, job.value_size, LANES):
            store_first(_pixel(target, at, i) + c, job.value_size - c, load(row + c) * share)


@function
def _write_gradient(job, dx, transposes, at):
    """values·summaryᵀ times φ's slope, which is φ itself up to 1."""
    transpose = _matrix(job, transposes, at[0], at[2], job.value_size + 1, job.features[1])
    shape = (at[3], job.size, job.value_size + 1)
    multiply(job.products, job.values + (1,), transpose, shape, False)
    for c in range(0, job.size, LANES):
        for i in range(at[3]):
            feature = load(job.features[0] + (i * job.features[1] + c))
            grad = load(job.products[0] + (i * job.products[1] + c)) * where(
                feature < 1, feature, 1
            )
            store_first(_pixel(dx, at, i) + c, job.size - c, grad)


@Kernel
def _summarise(task, arguments):
    job, v, sums = arguments[0]
    image, first, end = _strips(job, task)
    for start in range(first, end, STRIP):
        for head in range(job.heads):
            at = (image, start, head, min(STRIP, end - start))
            _read_features(job, at)
            _read_values(job, v, at)
            _add_products(job, sums, task, at)


@Kernel
def _attend(task, arguments):
    job, summaries, out = arguments[0]
    image, first, end = _strips(job, task)
    for start in range(first, end, STRIP):
        for head in range(job.heads):
            at = (image, start, head, min(STRIP, end - start))
            _read_features(job, at)
            _apply(job, summaries, at)
            _write_values(job, out, at, True)


@Kernel
def _query_gradients(task, arguments):
    """Writes dq, and sums the gradient of the summary."""
    job, (summaries, transposes), dout, dq, sums = arguments[0]
    (image, first, end), size = _strips(job, task), job.value_size
    for start in range(first, end, STRIP):
        for head in range(job.heads):
            at = (image, start, head, min(STRIP, end - start))
            _read_features(job, at)
            _apply(job, summaries, at)
            for i in range(at[3]):
                row = job.products[0] + i * job.products[1]
                share, product = 1 / max(row[size], EPSILON), splat(row, 0)
                for c in range(0, size, LANES):
                    product += load(row + c) * _read(dout, at, i, c, size)
                last = 0.0 if row[size] < EPSILON else -lane_sum(product) * share * share
                for c in range(0, size + 1, LANES):
                    _store_with_last(job, i, c, _read(dout, at, i, c, size) * share, last)
            _add_products(job, sums, task, at)
            _write_gradient(job, dq, transposes, at)


@Kernel
def _key_gradients(task, arguments):
    job, (dsummaries, transposes), v, dk, dv = arguments[0]
    image, first, end = _strips(job, task)
    for start in range(first, end, STRIP):
        for head in range(job.heads):
            at = (image, start, head, min(STRIP, end - start))
            _read_features(job, at)
            _read_values(job, v, at)
            _write_gradient(job, dk, transposes, at)
            _apply(job, dsummaries, at)
            _write_values(job, dv, at, False)


def _tokens(x: Tensor) -> tuple[Any, ...]:
    return strided(dense_heads(x.flatten(1, 2)))


def _job(x: Tensor, v: Tensor) -> FeatureJob:
    batch, height, width, heads, size = x.shape
    steps = whole_vectors(size), whole_vectors(v.shape[4] + 1)
    strips = [(Scratch(STRIP * step), step) for step in (*steps, max(steps))]
    shares = share_count(-(-height * width // STRIP), 16)
    return FeatureJob(_tokens(x), batch, height * width, heads, size, v.shape[4], shares, *strips)


def _summed(kernel: Kernel, job: FeatureJob, *args: Any) -> Tensor:
    sums = job.x[0].new_zeros(job.shares, job.batch, job.heads, job.size, job.values[1])
    kernel(job.shares * job.batch, job, *args, sums)
    return sum_in_order(sums, job.values[1])


def _both_ways(job: FeatureJob, summaries: Tensor) -> tuple[Tensor, Tensor]:
    transposes = summaries[..., : job.value_size + 1].mT
    return summaries, F.pad(transposes, (0, -job.size % LANES)).contiguous()


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        summaries = _summed(_summarise, _job(k, v), _tokens(v))
        job, out = _job(q, v), new(q, *q.shape[:4], v.shape[4])
        _attend(job.shares * job.batch, job, summaries, _tokens(out))
        ctx.save_for_backward(q, k, v, summaries)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, ...]:
        q, k, v, summaries = ctx.saved_tensors
        dq, dk, dv = (new(x, *x.shape) for x in (q, k, v))
        job = _job(q, v)
        found = _summed(
            _query_gradients, job, _both_ways(job, summaries), *map(_tokens, (dout, dq))
        )
        job = _job(k, v)
        _key_gradients(
            job.shares * job.batch, job, _both_ways(job, found), *map(_tokens, (v, dk, dv))
        )
        return dq, dk, dv


CPU.kernel("feature_attention", why_not_float32)(_Attention.apply)
