"""`unit_heads`, in one pass each way. A task is one row of pixels."""

import math
from typing import Any

import torch
from torch import Tensor

from ...ops.channel import EPSILON
from ..custom_op import dense_heads
from ..eager import first_order
from .backend import CPU, why_not_float32
from .launch import Kernel, new, sum_in_order
from .patches import head_map
from .simd import LANES, inline, lane_sum, load_first, splat, store_first


@inline
def _head(x, at):
    image, row, column, head = at
    return x.data + (image * x.image + row * x.down + column * x.across + head * x.head)


@inline
def _dot(a, b, size):
    total = splat(a, 0)
    for c in range(0, size, LANES):
        total += load_first(a + c, size - c) * load_first(b + c, size - c)
    return lane_sum(total)


@Kernel
def _forward(task, arguments):
    x, gain, y, (height, width, heads) = arguments[0]
    image, row = divmod(task, height)
    for column in range(width):
        for head in range(heads):
            at = (image, row, column, head)
            source, target = _head(x, at), _head(y, at)
            factor = gain[head] / max(math.sqrt(_dot(source, source, x.size)), EPSILON)
            for c in range(0, x.size, LANES):
                store_first(target + c, x.size - c, load_first(source + c, x.size - c) * factor)


@Kernel
def _backward(task, arguments):
    x, gain, dy, dx, dgain, (height, width, heads) = arguments[0]
    image, row = divmod(task, height)
    for column in range(width):
        for head in range(heads):
            at = (image, row, column, head)
            source, grad = _head(x, at), _head(dy, at)
            target, length = _head(dx, at), math.sqrt(_dot(source, source, x.size))
            inverse = 1 / max(length, EPSILON)
            along = _dot(source, grad, x.size) * inverse
            dgain[task * heads + head] += along
            factor, radial = gain[head] * inverse, 0.0 if length < EPSILON else along * inverse
            for c in range(0, x.size, LANES):
                value = load_first(grad + c, x.size - c)
                value -= load_first(source + c, x.size - c) * radial
                store_first(target + c, x.size - c, value * factor)


class _UnitHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor) -> Tensor:
        ctx.save_for_backward(x, gain)
        y = new(x, *x.shape)
        _forward(x.shape[:2].numel(), head_map(x), gain, head_map(y), tuple(x.shape[1:4]))
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, gain = ctx.saved_tensors
        dx, dgain = new(x, *x.shape), x.new_zeros(x.shape[:2].numel(), len(gain))
        maps = head_map(x), gain, head_map(dense_heads(dy)), head_map(dx)
        _backward(len(dgain), *maps, dgain, tuple(x.shape[1:4]))
        return dx, sum_in_order(dgain, len(gain))


@CPU.kernel("unit_heads", why_not_float32)
def _run(x: Tensor, gain: Tensor | None) -> Tensor:
    gain = x.new_ones(x.shape[3]) if gain is None else gain.contiguous()
    return _UnitHeads.apply(dense_heads(x), gain)
