"""`depthwise_conv` for 3×3 kernels, with channels in the lanes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...dispatch import FastPath
from ...padding import Padding
from ..custom_op import dense_heads
from .eager import why_not_eager
from .gelu import gelu
from .launch import Kernel, new, share_count, sum_in_order
from .simd import LANES, add_to, given, inline, load_first, splat, store_first, whole_vectors

TAPS = 9


class Image(NamedTuple):
    """A (B, H, W, C) tensor whose channels are adjacent."""

    data: Any
    image_step: int
    down: int
    across: int
    height: int
    width: int
    channels: int


def image(x: Tensor) -> Image:
    x = dense_heads(x)
    return Image(x, *x.stride()[:3], *x.shape[1:])


def taps(weight: Tensor, bias: Tensor | None) -> Tensor:
    """(TAPS + 1, C), the last row being the bias."""
    last = weight.new_zeros(len(weight)) if bias is None else bias
    return torch.cat([weight.flatten(1).T, last[None]])


@inline
def pixel(x, row, column):
    """`row` counts through all the images."""
    return x.data + (row // x.height * x.image_step + row % x.height * x.down + column * x.across)


@inline
def convolve(x, centre, i, j, weights, c, count):
    """At most `count` channels from `c` on, at the pixel `centre`, which is in row i, column j."""
    total = load_first(weights + (TAPS * x.channels + c), count)
    for a in range(3):
        for b in range(3):
            if _inside(x, i + a - 1, j + b - 1):
                value = load_first(centre + ((a - 1) * x.down + (b - 1) * x.across + c), count)
                total += value * load_first(weights + ((3 * a + b) * x.channels + c), count)
    return total


@inline
def _inside(x, i, j):
    return (i >= 0) & (i < x.height) & (j >= 0) & (j < x.width)


@Kernel
def _forward(row, arguments):
    x, weights, y = arguments[0]
    start, i, size = pixel(x, row, 0), row % x.height, x.channels
    for j in range(x.width):
        for c in range(0, size, LANES):
            value = convolve(x, start + j * x.across, i, j, weights, c, size - c)
            store_first(y + ((row * x.width + j) * size + c), size - c, value)


@Kernel
def _gate(row, arguments):
    """Fills `out` with the gated result or, given its gradient, with the convolution's."""
    x, weights, dy, out = arguments[0]
    start, i, half = pixel(x, row, 0), row % x.height, x.channels // 2
    for j in range(x.width):
        centre, place = start + j * x.across, (row * x.width + j) * half
        for c in range(0, half, LANES):
            gate, slope = gelu(convolve(x, centre, i, j, weights, c, half - c))
            value = convolve(x, centre, i, j, weights, half + c, half - c)
            if given(dy):
                grad = load_first(dy + (place + c), half - c)
                store_first(out + (2 * place + c), half - c, grad * value * slope)
                store_first(out + (2 * place + half + c), half - c, grad * gate)
            else:
                store_first(out + (place + c), half - c, gate * value)


@Kernel
def _backward(task, arguments):
    x, weights, dy, rows, tasks, dx, add, dweights = arguments[0]
    size, padded = x.channels, whole_vectors(x.channels)
    sums = dweights + task * (TAPS + 1) * padded
    for row in range(rows * task // tasks, rows * (task + 1) // tasks):
        start, i = pixel(x, row, 0), row % x.height
        for j in range(x.width):
            for c in range(0, size, LANES):
                place, count = (row * x.width + j) * size + c, size - c
                value = load_first(start + (j * x.across + c), count)
                total = load_first(dx + place, count) if add else splat(dx, 0)
                for a in range(3):
                    for b in range(3):
                        if _inside(x, i + 1 - a, j + 1 - b):
                            grad = load_first(
                                dy + (place + ((1 - a) * x.width + 1 - b) * size), count
                            )
                            total += grad * load_first(weights + ((3 * a + b) * size + c), count)
                            add_to(sums + ((3 * a + b) * padded + c), grad * value)
                add_to(sums + (TAPS * padded + c), load_first(dy + place, count))
                store_first(dx + place, count, total)


def gradients(
    x: Tensor, weights: Tensor, dy: Tensor, dx: Tensor, add: bool
) -> tuple[Tensor, Tensor]:
    """Fills or adds to `dx`, and returns the gradients of the weight and the bias."""
    rows, channels = x.shape[0] * x.shape[1], x.shape[3]
    tasks = share_count(rows, 8)
    parts = x.new_zeros(tasks, TAPS + 1, whole_vectors(channels))
    _backward(tasks, image(x), weights, dy, rows, tasks, dx, add, parts)
    total = sum_in_order(parts, channels)
    return total[:TAPS].T.reshape(channels, 1, 3, 3), total[TAPS]


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.gated, rows = gated, x.shape[0] * x.shape[1]
        y = new(x, *x.shape[:3], x.shape[3] // (2 if gated else 1))
        if gated:
            _gate(rows, image(x), taps(weight, bias), None, y)
        else:
            _forward(rows, image(x), taps(weight, bias), y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        weights, dy, dx = taps(weight, bias), dy.contiguous(), new(x, *x.shape)
        if ctx.gated:
            dgated, dy = dy, new(x, *x.shape)
            _gate(x.shape[0] * x.shape[1], image(x), weights, dgated, dy)
        dweight, dbias = gradients(x, weights, dy, dx, False)
        return dx, dweight, None if bias is None else dbias, None


def _run(x: Tensor, weight: Tensor, bias: Tensor | None, _: Padding, gated: bool) -> Tensor:
    return _Depthwise.apply(x, weight, bias, gated)


def _why_not(
    x: Tensor, weight: Tensor, bias: Tensor | None, padding: Padding, gated: bool
) -> str | None:
    if reason := why_not_eager(x, weight, bias):
        return reason
    fits = (
        padding.size == padding.padded
        and weight.shape == (*x.shape[3:], 1, 3, 3)
        and x.ndim == 4
        and (bias is None or bias.shape == x.shape[3:])
        and not (gated and x.shape[3] % 2)
    )
    return None if fits else "it takes a 3×3 kernel for each channel, without padding"


depthwise_conv = FastPath(_run, _why_not)
