"""`resample_pair`: a pixel's offset is predicted and used in one pass."""

import math
from typing import Any

import torch
from torch import Tensor

from ..eager import first_order
from .backend import CPU, why_not_float32
from .depthwise import RUN, convolve, gradients, image, pixel, taps
from .launch import Kernel, Scratch, new
from .simd import LANES, inline, lane_sum, load_first, splat, store_first


def _halves(x: Tensor) -> Tensor:
    """(2, C): each channel's share in dy and in dx."""
    size = x.shape[3]
    shares, half = x.new_zeros(2, size), size // 2
    shares[0, :half], shares[1, half:] = max(half, 1) ** -0.5, (size - half) ** -0.5
    return shares


@inline
def _neighbours(position, offset, length, radius):
    """The two positions to read along an axis, and the weight of the second."""
    whole = math.floor(offset) if abs(offset) <= radius else 0  # NaN must not become an address
    first = position + whole
    return min(max(first, 0), length - 1), min(max(first + 1, 0), length - 1), offset - whole


@inline
def _corners(x, i, j, offsets, radius):
    """How many rows and columns the four pixels to read lie from pixel (i, j), and the weights."""
    top, bottom, down = _neighbours(i, offsets[0], x.height, radius)
    left, right, across = _neighbours(j, offsets[1], x.width, radius)
    return (
        (top - i, bottom - i),
        (left - j, right - j),
        splat(offsets, down),
        splat(offsets, across),
    )


@inline
def _read_row(x, centre, row, columns, across, count):
    """The value between two pixels of a row, and its slope."""
    left = load_first(centre + (row * x.down + columns[0] * x.across), count)
    slope = load_first(centre + (row * x.down + columns[1] * x.across), count) - left
    return left + slope * across, slope


@Kernel
def _forward(row, arguments):
    x, weights, halves, radius, offsets, y, mixed = arguments[0]
    start, i, size = pixel(x, row, 0), row % x.height, x.channels
    offsets = offsets + 2 * row * x.width
    for j in range(x.width):
        if j % RUN == 0:
            convolve(x, row, j, min(RUN, x.width - j), weights, mixed, False)
        dy = dx = splat(y, 0)
        for c in range(0, size, LANES):
            value = load_first(mixed + (j % RUN * size + c), size - c)
            dy += value * load_first(halves + c, size - c)
            dx += value * load_first(halves + (size + c), size - c)
        offsets[2 * j], offsets[2 * j + 1] = lane_sum(dy), lane_sum(dx)
    for j in range(2 * x.width):
        offsets[j] = radius * math.tanh(offsets[j] / radius)
    for j in range(x.width):
        rows, columns, down, across = _corners(x, i, j, offsets + 2 * j, radius)
        for c in range(0, size, LANES):
            centre = start + (j * x.across + c)
            upper = _read_row(x, centre, rows[0], columns, across, size - c)[0]
            lower = _read_row(x, centre, rows[1], columns, across, size - c)[0]
            store_first(
                y + ((row * x.width + j) * size + c), size - c, upper + (lower - upper) * down
            )


@Kernel
def _backward(task, arguments):
    """Adds the sampling's share to `dx`, and fills the gradient of the convolution's result."""
    x, halves, radius, offsets, dy, (first, band, total), dx, dmixed = arguments[0]
    size, top = x.channels, first + 2 * task * band
    for row in range(top, min(top + band, total)):
        start, i = pixel(x, row, 0), row % x.height
        for j in range(x.width):
            place, offset = (row * x.width + j) * size, offsets + 2 * (row * x.width + j)
            rows, columns, down, across = _corners(x, i, j, offset, radius)
            ddown = dacross = splat(dx, 0)
            for c in range(0, size, LANES):
                centre, count = start + (j * x.across + c), size - c
                grad = load_first(dy + (place + c), count)
                upper, upper_slope = _read_row(x, centre, rows[0], columns, across, count)
                lower, lower_slope = _read_row(x, centre, rows[1], columns, across, count)
                ddown += grad * (lower - upper)
                dacross += grad * (upper_slope + (lower_slope - upper_slope) * down)
                for a in range(2):
                    for b in range(2):
                        share = (down if a else 1 - down) * (across if b else 1 - across)
                        target = dx + (place + (rows[a] * x.width + columns[b]) * size + c)
                        store_first(target, count, load_first(target, count) + grad * share)
            by_row = splat(dx, lane_sum(ddown) * (1 - (offset[0] / radius) ** 2))
            by_column = splat(dx, lane_sum(dacross) * (1 - (offset[1] / radius) ** 2))
            for c in range(0, size, LANES):
                grad = by_row * load_first(halves + c, size - c)
                grad += by_column * load_first(halves + (size + c), size - c)
                store_first(dmixed + (place + c), size - c, grad)


class _Resample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, radius: float) -> Tensor:
        y, offsets = new(x, *x.shape), x.new_empty(*x.shape[:3], 2)
        rows, mixed = x.shape[0] * x.shape[1], Scratch(RUN * x.shape[3])
        _forward(rows, image(x), taps(weight, None), _halves(x), radius, offsets, y, mixed)
        ctx.save_for_backward(x, weight, offsets)
        ctx.radius = radius
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, offsets = ctx.saved_tensors
        dx, dmixed = new(x, *x.shape).zero_(), new(x, *x.shape)
        given = (image(x), _halves(x), ctx.radius, offsets, dy.contiguous())
        # Bands this tall write only to themselves and their neighbours, so they take turns.
        band, rows = 2 * math.ceil(ctx.radius) + 2, x.shape[0] * x.shape[1]
        for first in (0, band):
            _backward(len(range(first, rows, 2 * band)), *given, (first, band, rows), dx, dmixed)
        return dx, gradients(x, weight, dmixed, dx, True)[0], None


def _why_not(k: Tensor, v: Tensor, weights: Any, radius: int, _: Any) -> str | None:
    if reason := why_not_float32(k, v, *weights):
        return reason
    kernels = [weight.shape for weight in weights]
    fits = kernels == [(x.shape[3:].numel(), 1, 3, 3) for x in (k, v)] and radius > 0
    return None if fits else "it takes a 3×3 kernel for each channel, without padding"


@CPU.kernel("resample_pair", _why_not)
def _run(k: Tensor, v: Tensor, weights: Any, radius: int, _: Any) -> tuple[Tensor, ...]:
    return tuple(
        _Resample.apply(x.flatten(3), weight, float(radius)).view(x.shape)
        for x, weight in zip((k, v), weights, strict=True)
    )
