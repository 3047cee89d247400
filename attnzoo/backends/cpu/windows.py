"""`window_layer`, without gradients. A window never leaves the cache.

Its pixels lie in the lanes, so no width is padded and the weights are read as they are.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...fusion.padding import Padding
from ...fusion.weights import Linear, Norm
from ...ops.box import Box, Span
from ..eager import dense
from .attention_kernels import exponentiate, finite_peak
from .backend import CPU, why_not_float32
from .launch import Kernel, Scratch, new
from .linear import layer_parameters, why_not_layer
from .linear_kernels import Layer, activate
from .product import PANEL, multiply
from .simd import (
    LANES,
    fill,
    function,
    given,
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

PIXELS = range(16, 577)  # a smaller window leaves lanes empty, and a larger outgrows the cache
WIDEST = 512  # channels, beyond which the weights do


class Side(NamedTuple):
    length: int
    window: int
    offset: int
    windows: int


class WindowJob(NamedTuple):
    qkv: Layer  # `panels` is the weight as it is
    proj: Layer
    rows: Side
    columns: Side
    heads: int
    scale: float
    biases: Any  # `_by_key_column` for the first window of a row, those within, and the last
    step: int  # from one channel's pixels to the next one's
    pixels: Any  # (pixels, channels in whole vectors)
    lanes: Any  # (channels, step)
    packed: Any  # (3 · channels, step)
    weights: Any  # (keys, PANEL)


@Kernel
def _forward(task, arguments):
    job, x, y = arguments[0]
    above, column = divmod(task, job.columns.windows)
    image, row = divmod(above, job.rows.windows)
    (top, rows), (left, columns) = _span(job.rows, row), _span(job.columns, column)
    dim, count = job.qkv.inputs, rows * columns
    padded, line = whole_vectors(dim), job.columns.length * dim
    corner = (image * job.rows.length + top) * line + left * dim

    for i in range(rows):
        activate(job.qkv, x + (corner + i * line), job.pixels + i * columns * padded, columns)
    fill(job.pixels + count * padded, (whole_vectors(count) - count) * padded, 0)
    _transpose_all(job.lanes, job.step, job.pixels, padded, count, dim)
    _project(job.qkv, job.lanes, job.packed, job.step, count)
    bias = job.biases[0 if column == 0 else 2 if column + 1 == job.columns.windows else 1]
    for head in range(job.heads):
        for i in range(rows * head // job.heads, rows * (head + 1) // job.heads):
            prefetch_run(y + (corner + i * line), 0, columns * dim)
            prefetch_run(x + (corner + i * line), columns * dim, 2 * columns * dim)  # the next one
        for first in range(0, count, PANEL):
            _attend(job, head, first, rows, columns, bias)
    _project(job.proj, job.lanes, job.packed, job.step, count)
    _transpose_all(job.pixels, padded, job.packed, job.step, dim, count)
    for i in range(rows):
        for j in range(columns):
            place, source = corner + i * line + j * dim, job.pixels + (i * columns + j) * padded
            for c in range(0, dim, LANES):
                value = load(source + c)
                if given(job.qkv.gain):
                    value += load_first(x + (place + c), dim - c)
                store_first(y + (place + c), dim - c, value)


@inline
def _span(side, index):
    """Where a window starts along one axis, and how much of it is on the map."""
    start = index * side.window - side.offset
    return max(start, 0), min(start + side.window, side.length) - max(start, 0)


@function
def _transpose_all(target, target_row, source, source_row, rows, columns):
    for i in range(0, rows, LANES):
        for j in range(0, columns, LANES):
            square = source + (i * source_row + j)
            transpose(target + (j * target_row + i), target_row, square, source_row)


@function
def _project(layer, source, target, step, count):
    for channel in range(layer.outputs):
        fill(target + channel * step, count, layer.bias[channel] if given(layer.bias) else 0)
    shape = (layer.outputs, count, layer.inputs)
    multiply((target, step), (layer.panels, layer.inputs, 1), (source, step), shape, True)


@inline
def _attend(job, head, first, rows, columns, bias):
    """Writes one head's result to `job.lanes`, for a PANEL of queries from `first` on."""
    size, count, side = job.qkv.inputs // job.heads, rows * columns, 2 * job.rows.window - 1
    queries, part = min(PANEL, count - first), job.qkv.inputs * job.step
    q, out = job.packed + head * size * job.step, job.lanes + (head * size * job.step + first)
    weights, shares = (job.weights, PANEL), job.pixels
    multiply(weights, (q + part, 1, job.step), (q + first, job.step), (count, queries, size), False)
    for lane in range(0, queries, LANES):
        peak = splat(q, -math.inf)
        for i in range(rows):
            row = bias + ((head * columns * side + side // 2 - i) * columns + first + lane)
            for j in range(columns):
                key = job.weights + ((i * columns + j) * PANEL + lane)
                logit = load(key) * job.scale + load(row + j * side * columns)
                store(key, logit)
                peak = where(peak < logit, logit, peak)
        store(shares + lane, 1 / exponentiate(job.weights + lane, count, PANEL, finite_peak(peak)))
    multiply((out, job.step), (q + 2 * part, job.step, 1), weights, (size, queries, count), False)
    for channel in range(size):
        for lane in range(0, queries, LANES):
            target = out + (channel * job.step + lane)
            store(target, load(target) * load(shares + lane))


def _by_key_column(bias: Tensor, columns: int) -> Tensor:
    """(heads, key column, row offset, query column), so that a key's biases are one run."""
    window = (bias.shape[2] + 1) // 2
    runs = bias.unfold(2, columns, 1)[:, :, window - columns : window].flip(2)
    return F.pad(runs.transpose(1, 2).flatten(), (0, LANES))


def _layer(norm: Norm | None, linear: Linear) -> Layer:
    before, *tensors = layer_parameters(norm, linear)
    outputs, inputs = linear.weight.shape
    return Layer(inputs, outputs, before, *map(dense, tensors))


def _why_not(
    x: Tensor, norm: Norm | None, qkv: Linear, proj: Linear, count: int, *rest: Any
) -> str | None:
    (heads, bias, box, _), dim = rest, x.shape[-1]
    if torch.is_grad_enabled():
        return "a backward pass needs q, k and v"
    if box != Box(*(Span(span.window, False, span.shift) for span in box)):
        return "it takes only fixed windows, with no halo or dilation"
    if box.rows.window * box.columns.window not in PIXELS or dim > WIDEST:
        return "separate kernels are faster at this size"
    if reason := (
        why_not_float32(x, bias)
        or why_not_layer(x, norm, qkv, heads)
        or why_not_layer(x, None, proj, heads)
    ):
        return reason
    fits = (x.ndim, len(qkv.weight), len(proj.weight), count * heads.size) == (4, 3 * dim, dim, dim)
    fits = fits and (bias is None or bias.shape == box.bias_shape(count))
    return None if fits else "the weights don't match the channels"


@CPU.kernel("window_layer", _why_not)
def _run(
    x: Tensor,
    norm: Norm | None,
    qkv: Linear,
    proj: Linear,
    heads: int,
    _: Padding,
    bias: Tensor | None,
    box: Box,
    scale: float,
) -> Tensor:
    batch, height, width, dim = x.shape
    rows, columns = (
        Side(length, span.window, span.offset, -(-(length + span.offset) // span.window))
        for span, length in zip(box, (height, width), strict=True)
    )
    window, offset = columns.window, columns.offset
    bias = x.new_zeros(box.bias_shape(heads)) if bias is None else bias
    widths = min(window - offset, width), window, (width + offset - 1) % window + 1
    biases = {each: _by_key_column(bias, each) for each in set(widths)}
    count, padded = whole_vectors(rows.window * window), whole_vectors(dim)
    step = count | LANES  # rows an odd number of vectors apart use all of the cache
    job = WindowJob(
        *(_layer(norm, qkv), _layer(None, proj), rows, columns),
        heads=heads,
        scale=float(scale),
        biases=tuple(biases[each] for each in widths),
        step=step,
        pixels=Scratch(count * padded),
        lanes=Scratch(padded * step),
        packed=Scratch(3 * padded * step),
        weights=Scratch(count * PANEL),
    )
    y = new(x, *x.shape)
    _forward(batch * rows.windows * columns.windows, job, x.contiguous(), y)
    return y
