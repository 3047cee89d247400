"""`convolve_tiles` by Winograd's F(4×4, 3×3), which needs a quarter of the products.

Each 6×6 tile is spread over 36 points, at each of which the channels go through a matrix product.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from ...fusion.weights import Conv
from .backend import CPU, why_not_float32
from .launch import Kernel, Scratch, new
from .product import PANEL, STRIP, multiply
from .simd import (
    LANES,
    function,
    inline,
    load,
    load_first,
    store,
    store_first,
    whole_vectors,
)
from .transposing import Transpose

# The points are 0, ±A, ±B and infinity. These round several times less than the usual 1 and 2.
A, B = 0.625, 1.5
POINTS = 36
TILES = 24  # of a task: they share each read of the weights, and stay in cache
ROUND = 4 * STRIP  # tiles that the weight's gradient spreads at a time
FEWEST_CHANNELS, FEWEST_PIXELS = 24, 1024  # below which the transforms cost what they save


@inline
def _six(pointer, step):
    first = load(pointer), load(pointer + step), load(pointer + 2 * step)
    return first + (load(pointer + 3 * step), load(pointer + 4 * step), load(pointer + 5 * step))


@inline
def _put(pointer, step, vectors):
    for i in range(len(vectors)):
        store(pointer + i * step, vectors[i])


@inline
def _spread_pixels(d):
    even_a, odd_a = d[4] - B * B * d[2], A * (d[3] - B * B * d[1])
    even_b, odd_b = d[4] - A * A * d[2], B * (d[3] - A * A * d[1])
    zero = even_a - A * A * (d[2] - B * B * d[0])
    infinity = d[5] - (A * A + B * B) * d[3] + A * A * B * B * d[1]
    return zero, even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, infinity


@inline
def _spread_taps(first, middle, last):
    by_a, by_b = 0.5 / (A * A * (A * A - B * B)), 0.5 / (B * B * (B * B - A * A))
    even_a, even_b = first + A * A * last, first + B * B * last
    at_a = (even_a + A * middle) * by_a, (even_a - A * middle) * by_a
    at_b = (even_b + B * middle) * by_b, (even_b - B * middle) * by_b
    return (first * (1 / (A * B) ** 2),) + at_a + at_b + (last,)


@inline
def _gather(m):
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    third = m[5] + A**3 * odd_a + B**3 * odd_b
    return m[0] + even_a + even_b, A * odd_a + B * odd_b, A * A * even_a + B * B * even_b, third


@Kernel
def _spread_weights(task, arguments):
    """From (3, 3, inputs, panels · PANEL) to (panels, POINTS, inputs, PANEL)."""
    taps, inputs, panels, spread, square = arguments[0]
    panel, channel, tap = task // inputs, task % inputs, inputs * panels * PANEL
    for c in range(0, PANEL, LANES):
        source = taps + ((channel * panels + panel) * PANEL + c)
        target = spread + ((panel * POINTS * inputs + channel) * PANEL + c)
        for j in range(3):
            top = source + j * tap
            column = _spread_taps(load(top), load(top + 3 * tap), load(top + 6 * tap))
            _put(square + j * LANES, 3 * LANES, column)
        for i in range(6):
            left = square + i * 3 * LANES
            row = _spread_taps(load(left), load(left + LANES), load(left + 2 * LANES))
            _put(target + i * 6 * inputs * PANEL, inputs * PANEL, row)


@inline
def _corner(tile, height, width):
    """A tile's first row and column, and how many pixels come before that one."""
    down, across = (height + 3) // 4, (width + 3) // 4
    top, left = tile // across % down * 4, tile % across * 4
    return top, left, (tile // across // down * height + top) * width + left


@function
def _read_tile(x, tile, height, width, size, target, step, square):
    top, left, place = _corner(tile, height, width)
    line = width * size
    for c in range(0, size, LANES):
        for j in range(6):
            count = size - c if 0 < left + j <= width else 0
            first = x + ((place + j - 1) * size + c)
            column = (
                load_first(first + -line, count if top else 0),
                load_first(first, count),
                load_first(first + line, count if top + 1 < height else 0),
                load_first(first + 2 * line, count if top + 2 < height else 0),
                load_first(first + 3 * line, count if top + 3 < height else 0),
                load_first(first + 4 * line, count if top + 4 < height else 0),
            )
            _put(square + j * LANES, 6 * LANES, _spread_pixels(column))
        for i in range(6):
            row = _spread_pixels(_six(square + i * 6 * LANES, LANES))
            _put(target + (i * 6 * step + c), step, row)


@function
def _write_tile(y, tile, height, width, size, count, bias, source, step, square):
    """Writes `count` of each pixel's `size` channels."""
    top, left, place = _corner(tile, height, width)
    for c in range(0, count, LANES):
        offset = load_first(bias + c, count - c)
        for j in range(6):
            _put(square + j * LANES, 6 * LANES, _gather(_six(source + (j * step + c), 6 * step)))
        for i in range(min(4, height - top)):
            row = _gather(_six(square + i * 6 * LANES, LANES))
            for j in range(4):
                target = y + ((place + i * width + j) * size + c)
                store_first(target, count - c if left + j < width else 0, row[j] + offset)


@Kernel
def _forward(task, arguments):
    x, weights, bias, y, (tiles, height, width, inputs, outputs), scratch = arguments[0]
    spread, sums, square = scratch
    first, count, padded = task * TILES, min(TILES, tiles - task * TILES), whole_vectors(inputs)
    step, sums_step = TILES * padded | LANES, TILES * PANEL | LANES  # odd, to use all of the cache
    for t in range(count):
        _read_tile(x, first + t, height, width, inputs, spread + t * padded, step, square)
    for column in range(0, outputs, PANEL):
        columns = min(PANEL, outputs - column)
        for point in range(POINTS):
            panel = weights + (column * POINTS + point * PANEL) * inputs, PANEL
            target, source = (sums + point * sums_step, PANEL), (spread + point * step, padded, 1)
            multiply(target, source, panel, (count, columns, inputs), False)
        for t in range(count):
            place = y + column, first + t, height, width, outputs, columns
            _write_tile(*place, bias + column, sums + t * PANEL, sums_step, square)


def _tiles(x: Tensor) -> int:
    return x.shape[0] * -(-x.shape[1] // 4) * -(-x.shape[2] // 4)


def _convolved(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (batch, height, width, inputs), outputs = x.shape, len(weight)
    panels, square = -(-outputs // PANEL), Scratch(POINTS * LANES)
    taps = F.pad(weight.permute(2, 3, 1, 0), (0, panels * PANEL - outputs)).contiguous()
    weights = new(x, panels, POINTS, inputs, PANEL)
    _spread_weights(panels * inputs, taps, inputs, panels, weights, square)

    y, tiles = new(x, batch, height, width, outputs), _tiles(x)
    sizes = (POINTS * (TILES * size + LANES) for size in (whole_vectors(inputs), PANEL))
    bias = x.new_zeros(outputs) if bias is None else bias.contiguous()
    shape, scratch = (tiles, height, width, inputs, outputs), (*map(Scratch, sizes), square)
    _forward(-(-tiles // TILES), x, weights, bias, y, shape, scratch)
    return y


@inline
def _spread_gradient(d0, d1, d2, d3):
    """The transpose of `_gather`."""
    even_a, odd_a = d0 + A * A * d2, A * d1 + A**3 * d3
    even_b, odd_b = d0 + B * B * d2, B * d1 + B**3 * d3
    return d0, even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, d3


@function
def _read_gradient(dy, tile, height, width, size, target, step, square):
    top, left, place = _corner(tile, height, width)
    line = width * size
    for c in range(0, size, LANES):
        for j in range(4):
            count, first = size - c if left + j < width else 0, dy + ((place + j) * size + c)
            column = _spread_gradient(
                load_first(first, count),
                load_first(first + line, count if top + 1 < height else 0),
                load_first(first + 2 * line, count if top + 2 < height else 0),
                load_first(first + 3 * line, count if top + 3 < height else 0),
            )
            _put(square + j * LANES, 6 * LANES, column)
        for i in range(6):
            d = _six(square + i * 6 * LANES, LANES)
            _put(target + (i * 6 * step + c), step, _spread_gradient(d[0], d[1], d[2], d[3]))


@Kernel
def _spread_both(task, arguments):
    first, height, width, (x, inputs, xs, x_step), (dy, outputs, dys, dy_step), square = arguments[
        0
    ]
    tile, left, right = first + task, task * whole_vectors(inputs), task * whole_vectors(outputs)
    _read_tile(x, tile, height, width, inputs, xs + left, x_step, square)
    _read_gradient(dy, tile, height, width, outputs, dys + right, dy_step, square)


@Kernel
def _add_products(point, arguments):
    tiles, (_, inputs, xs, x_step), (_, outputs, dys, dy_step), sums = arguments[0]
    left, right = whole_vectors(inputs), whole_vectors(outputs)
    for t in range(0, tiles, STRIP):
        a, b = (
            (xs + (point * x_step + t * left), 1, left),
            (dys + (point * dy_step + t * right), right),
        )
        shape = inputs, outputs, min(STRIP, tiles - t)
        multiply((sums + point * inputs * right, right), a, b, shape, True)


def _weight_gradient(x: Tensor, dy: Tensor) -> Tensor:
    (_, height, width, inputs), outputs, tiles = x.shape, dy.shape[3], _tiles(x)
    maps = []
    for each in (x, dy):
        step = min(tiles, ROUND) * whole_vectors(each.shape[3]) | LANES
        maps.append((each, each.shape[3], new(x, POINTS, step), step))
    sums = x.new_zeros(6, 6, inputs, whole_vectors(outputs))
    for first in range(0, tiles, ROUND):
        count = min(ROUND, tiles - first)
        _spread_both(count, first, height, width, *maps, Scratch(POINTS * LANES))
        _add_products(POINTS, count, *maps, sums)
    spread = np.array(_spread_taps(*np.eye(3)))
    taps = sums.new_tensor(np.kron(spread, spread).T) @ sums.view(POINTS, -1)
    return taps.view(3, 3, inputs, -1)[..., :outputs].permute(3, 2, 0, 1).contiguous()


class _Convolve(torch.autograd.Function):
    """Its backward pass can be differentiated again, as a gradient penalty needs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolved(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), dy = ctx.saved_tensors, dy.contiguous()
        for_x, for_weight, for_bias = ctx.needs_input_grad
        dx = _Convolve.apply(dy, weight.transpose(0, 1).flip(2, 3), None) if for_x else None
        dweight = None
        if for_weight and torch.is_grad_enabled():
            x, planes = x.permute(0, 3, 1, 2), dy.permute(0, 3, 1, 2)
            dweight = conv2d_weight(x, weight.shape, planes, padding=1)
        elif for_weight:
            dweight = _weight_gradient(x, dy)
        return dx, dweight, dy.sum((0, 1, 2)) if for_bias else None


def _why_not(x: Tensor, conv: Conv) -> str | None:
    weight, bias, groups = conv
    if reason := why_not_float32(x, weight, bias):
        return reason
    fits = x.ndim == 4 and groups == 1 and weight.shape[1:] == (x.shape[3], 3, 3)
    if not fits or (bias is not None and bias.shape != weight.shape[:1]):
        return "it takes a dense convolution that fits its input"
    small = min(weight.shape[:2]) < FEWEST_CHANNELS or x.shape[1] * x.shape[2] < FEWEST_PIXELS
    return "torch's own kernel is as fast at this size" if small else None


@CPU.kernel("convolve_tiles", _why_not)
def _run(x: Tensor, conv: Conv) -> Tensor:
    planes = x.permute(0, 3, 1, 2)
    if x.is_contiguous() or not planes.is_contiguous():
        return _Convolve.apply(x.contiguous(), conv.weight, conv.bias)
    y = _Convolve.apply(Transpose.apply(planes.flatten(2)).view(x.shape), conv.weight, conv.bias)
    return Transpose.apply(y.flatten(1, 2)).unflatten(2, x.shape[1:3]).permute(0, 2, 3, 1)
