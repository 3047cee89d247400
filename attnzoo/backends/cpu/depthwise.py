"""`depthwise_conv` for 3×3 kernels, with channels in the lanes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...fusion.padding import Padding
from ...fusion.weights import Conv
from ..custom_op import dense_heads
from ..eager import first_order
from .backend import CPU, why_not_float32
from .elementary import gelu
from .launch import Kernel, Scratch, new, share_count, sum_in_order
from .simd import (
    LANES,
    add_to,
    function,
    given,
    inline,
    load_first,
    prefetch,
    splat,
    store_first,
    whole_vectors,
)

TAPS = 9
RUN = 16  # pixels over which a window slides in registers, before the next channels have their turn


class Image(NamedTuple):
    """A (B, H, W, C) tensor whose channels are adjacent."""

    data: Any
    image_step: int
    up: int
    down: int
    across: int
    height: int
    width: int
    channels: int


def image(x: Tensor) -> Image:
    x = dense_heads(x)
    return Image(x, x.stride(0), -x.stride(1), *x.stride()[1:3], *x.shape[1:])


def taps(weight: Tensor, bias: Tensor | None) -> Tensor:
    """(TAPS + 1, C), the last row being the bias."""
    last = weight.new_zeros(len(weight)) if bias is None else bias
    return torch.cat([weight.flatten(1).T, last[None]])


@inline
def pixel(x, row, column):
    """`row` counts through all the images."""
    return x.data + (row // x.height * x.image_step + row % x.height * x.down + column * x.across)


@inline
def _column(x, start, row, j, count):
    """Column j of the three rows around `row`, which begins at `start`. Zero off the map."""
    i, centre = row % x.height, start + j * x.across
    count = count if 0 <= j < x.width else 0
    above = load_first(centre + x.up, count if i > 0 else 0)
    below = load_first(centre + x.down, count if i + 1 < x.height else 0)
    return above, load_first(centre, count), below


@inline
def _three(pointer, step, count):
    return (
        load_first(pointer, count),
        load_first(pointer + step, count),
        load_first(pointer + 2 * step, count),
    )


@inline
def _dot(a, b):
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@function
def convolve(x, row, first, pixels, weights, y, add):
    """Fills, or adds to, the dense `y` with some `pixels` of a row, from column `first` on."""
    size = x.channels
    for c in range(0, size, LANES):
        start, count = pixel(x, row, 0) + c, size - c
        w0 = _three(weights + c, 3 * size, count)
        w1 = _three(weights + (size + c), 3 * size, count)
        w2 = _three(weights + (2 * size + c), 3 * size, count)
        bias = load_first(weights + (TAPS * size + c), count)
        left, middle = (
            _column(x, start, row, first - 1, count),
            _column(x, start, row, first, count),
        )
        for j in range(pixels):
            right, target = _column(x, start, row, first + j + 1, count), y + (j * size + c)
            prefetch(start + (x.down + (first + j + RUN) * x.across))
            total = (bias + _dot(left, w0)) + (_dot(middle, w1) + _dot(right, w2))
            store_first(target, count, total + load_first(target, count) if add else total)
            left, middle = middle, right


@Kernel
def _forward(row, arguments):
    x, weights, y, add = arguments[0]
    for first in range(0, x.width, RUN):
        target = y + (row * x.width + first) * x.channels
        convolve(x, row, first, min(RUN, x.width - first), weights, target, add)


@function
def gate(mixed, out, pixels, half):
    """gelu(one half of each dense pixel) · the other half"""
    for j in range(pixels):
        for c in range(0, half, LANES):
            source, count = mixed + (2 * j * half + c), half - c
            gated = gelu(load_first(source, count))[0] * load_first(source + half, count)
            store_first(out + (j * half + c), count, gated)


@function
def _gate_backward(mixed, dy, dmixed, pixels, half):
    for j in range(pixels):
        for c in range(0, half, LANES):
            place, count = 2 * j * half + c, half - c
            opening, slope = gelu(load_first(mixed + place, count))
            grad, value = load_first(dy + (j * half + c), count), mixed + (place + half)
            store_first(dmixed + place, count, grad * load_first(value, count) * slope)
            store_first(dmixed + (place + half), count, grad * opening)


@Kernel
def _gate(row, arguments):
    """Fills `out` with the gated result or, given its gradient, with the convolution's."""
    x, weights, dy, out, mixed = arguments[0]
    half = x.channels // 2
    for first in range(0, x.width, RUN):
        place, pixels = (row * x.width + first) * half, min(RUN, x.width - first)
        convolve(x, row, first, pixels, weights, mixed, False)
        if given(dy):
            _gate_backward(mixed, dy + place, out + 2 * place, pixels, half)
        else:
            gate(mixed, out + place, pixels, half)


@inline
def _add_scaled(sums, column, grad):
    return sums[0] + column[0] * grad, sums[1] + column[1] * grad, sums[2] + column[2] * grad


@Kernel
def _weight_gradient(task, arguments):
    x, dy, rows, tasks, dweights = arguments[0]
    size, padded = x.channels, whole_vectors(x.channels)
    for row in range(rows * task // tasks, rows * (task + 1) // tasks):
        for first in range(0, x.width, RUN):
            for c in range(0, size, LANES):
                start, count, total = pixel(x, row, 0) + c, size - c, splat(dy, 0)
                d0 = d1 = d2 = (total, total, total)
                left = _column(x, start, row, first - 1, count)
                middle = _column(x, start, row, first, count)
                for j in range(first, min(first + RUN, x.width)):
                    right, source = (
                        _column(x, start, row, j + 1, count),
                        dy + ((row * x.width + j) * size + c),
                    )
                    prefetch(start + (x.down + (j + RUN) * x.across))
                    prefetch(source + RUN * size)
                    grad = load_first(source, count)
                    d0, d1 = _add_scaled(d0, left, grad), _add_scaled(d1, middle, grad)
                    d2, total = _add_scaled(d2, right, grad), total + grad
                    left, middle = middle, right
                sums, found = dweights + (task * (TAPS + 1) * padded + c), d0 + d1 + d2
                for tap in range(TAPS):
                    add_to(sums + tap * padded, found[tap % 3 * 3 + tap // 3])
                add_to(sums + TAPS * padded, total)


def gradients(
    x: Tensor, weight: Tensor, dy: Tensor, dx: Tensor, add: bool
) -> tuple[Tensor, Tensor]:
    """Fills or adds to `dx`, and returns the gradients of the weight and the bias."""
    rows, channels = x.shape[0] * x.shape[1], x.shape[3]
    _forward(rows, image(dy), taps(weight.flip(2, 3), None), dx, add)
    tasks = share_count(rows, 8)
    parts = x.new_zeros(tasks, TAPS + 1, whole_vectors(channels))
    _weight_gradient(tasks, image(x), dy, rows, tasks, parts)
    total = sum_in_order(parts, channels)
    return total[:TAPS].T.reshape(channels, 1, 3, 3), total[TAPS]


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.gated, rows = gated, x.shape[0] * x.shape[1]
        y = new(x, *x.shape[:3], x.shape[3] // (2 if gated else 1))
        if gated:
            _gate(rows, image(x), taps(weight, bias), None, y, Scratch(RUN * x.shape[3]))
        else:
            _forward(rows, image(x), taps(weight, bias), y, False)
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        dy, dx = dy.contiguous(), new(x, *x.shape)
        if ctx.gated:
            dgated, dy = dy, new(x, *x.shape)
            mixed = Scratch(RUN * x.shape[3])
            _gate(x.shape[0] * x.shape[1], image(x), taps(weight, bias), dgated, dy, mixed)
        dweight, dbias = gradients(x, weight, dy, dx, False)
        return dx, dweight, None if bias is None else dbias, None


def why_not_taps(x: Tensor, conv: Conv, channels: int) -> str | None:
    weight, bias, _ = conv
    fits = weight.shape == (channels, 1, 3, 3) and (bias is None or bias.shape == (channels,))
    return why_not_float32(x, weight, bias) if fits else "it takes a 3×3 kernel for each channel"


def _why_not(x: Tensor, conv: Conv, padding: Padding, gated: bool) -> str | None:
    if padding.size != padding.padded or x.ndim != 4 or (gated and x.shape[3] % 2):
        return "the channels are padded, or don't pair up"
    return why_not_taps(x, conv, x.shape[3])


@CPU.kernel("depthwise_conv", _why_not)
def _run(x: Tensor, conv: Conv, _: Padding, gated: bool) -> Tensor:
    return _Depthwise.apply(x, conv.weight, conv.bias, gated)
