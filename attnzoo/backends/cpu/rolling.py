"""`linear_depthwise` and `gated_mlp`, without gradients.

The wide map between the linear layer and the convolution exists only as a ring of three rows.
"""

import math

import torch
from torch import Tensor

from ...fusion.padding import Padding
from ...fusion.weights import Conv, Linear, Norm
from .backend import CPU
from .depthwise import RUN, Image, convolve, gate, taps, why_not_taps
from .launch import Kernel, Scratch, new
from .linear import NO_LAYER, layer_parameters, layer_scratch, packed_layer, why_not_layer
from .linear_kernels import apply_layer
from .simd import inline

BAND, COLUMNS = 32, 46  # of a task, which also projects the pixels around them
TASKS_PER_THREAD = 2  # with fewer, the separate kernels give the same bits sooner


@Kernel
def _forward(task, arguments):
    first, weights, second, x, y, (height, width, down, across), scratch = arguments[0]
    ring, mixed, gated, a, sums = scratch
    image, size = task // across // down * height, first.outputs
    top, bottom = _share(task // across % down, down, height)
    left, right = _share(task % across, across, width)
    start, end, line = max(left - 1, 0), min(right + 1, width), (COLUMNS + 2) * size
    projected = max(top - 1, 0)
    for i in range(top, bottom):
        while projected < min(i + 2, height):
            source = x + ((image + projected) * width + start) * first.inputs
            apply_layer(first, source, ring + projected % 3 * line, x, False, end - start, a, sums)
            projected += 1
        up, below = ((i + 2) % 3 - i % 3) * line, ((i + 1) % 3 - i % 3) * line
        # Its neighbours are found from row i, so only that must fall on its slot.
        rows = Image(
            ring + (i % 3 * line - i * below), 0, up, below, size, height, end - start, size
        )
        place = (image + i) * width + left
        for j in range(0, right - left, RUN):
            count = min(RUN, right - left - j)
            target = mixed if second.outputs else y + (place + j) * size
            convolve(rows, i, left - start + j, count, weights, target, False)
            if second.outputs:
                gate(mixed, gated + j * second.inputs, count, second.inputs)
        if second.outputs:
            place *= second.outputs
            apply_layer(second, gated, y + place, x + place, True, right - left, a, sums)


@inline
def _share(index, count, length):
    return length * index // count, length * (index + 1) // count


def _grid(x: Tensor) -> tuple[int, int]:
    return -(-x.shape[1] // BAND), -(-x.shape[2] // COLUMNS)


def _run(x: Tensor, norm: Norm | None, fc1: Linear, conv: Conv, fc2: Linear | None) -> Tensor:
    first = packed_layer(*layer_parameters(norm, fc1))
    second = NO_LAYER if fc2 is None else packed_layer(*layer_parameters(None, fc2))
    (batch, height, width), (down, across) = x.shape[:3], _grid(x)
    y = new(x, batch, height, width, second.outputs or first.outputs)
    sizes = (3 * (COLUMNS + 2) * first.outputs, RUN * first.outputs, COLUMNS * second.inputs)
    scratch = (*map(Scratch, sizes), *layer_scratch(first, second))
    layers, shape = (first, taps(conv.weight, conv.bias), second), (height, width, down, across)
    _forward(batch * down * across, *layers, x.contiguous(), y, shape, scratch)
    return y


def _why_not(
    x: Tensor, norm: Norm | None, linear: Linear, conv: Conv, padding: Padding
) -> str | None:
    if torch.is_grad_enabled():
        return "a backward pass needs the wide map"
    if reason := why_not_layer(x, norm, linear, padding):  # first: a trace can't count threads
        return reason
    if x.ndim != 4 or len(x) * math.prod(_grid(x)) < TASKS_PER_THREAD * torch.get_num_threads():
        return "the map is too small to share out"
    return why_not_taps(x, conv, len(linear.weight))


@CPU.kernel("linear_depthwise", _why_not)
def _linear_depthwise(
    x: Tensor, norm: Norm | None, linear: Linear, conv: Conv, _: Padding
) -> tuple[Tensor, Tensor | None]:
    return _run(x, norm, linear, conv, None), None if norm is None else x


def _why_not_gated(
    x: Tensor, norm: Norm, fc1: Linear, conv: Conv, fc2: Linear, padding: Padding
) -> str | None:
    hidden, odd = divmod(len(fc1.weight), 2)
    if odd or len(fc2.weight) != x.shape[-1]:
        return "the weights don't match the channels"
    return _why_not(x, norm, fc1, conv, padding) or why_not_layer(x, None, fc2, padding, hidden)


@CPU.kernel("gated_mlp", _why_not_gated)
def _gated_mlp(x: Tensor, norm: Norm, fc1: Linear, conv: Conv, fc2: Linear, _: Padding) -> Tensor:
    return _run(x, norm, fc1, conv, fc2)
