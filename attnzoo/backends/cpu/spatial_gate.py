"""`spatial_gate_mlp`, without gradients. The hidden layer exists only as a ring of three rows."""

import torch
from torch import Tensor

from ...fusion.padding import Padding
from ...fusion.weights import Conv, Linear, Norm
from ..eager import dense
from .backend import CPU
from .depthwise import RUN, Image, convolve, taps, why_not_taps
from .elementary import gelu
from .launch import Kernel, Scratch, new
from .linear import layer_parameters, layer_scratch, packed_layer, why_not_layer
from .linear_kernels import Layer, activate, apply_layer
from .rolling import COLUMNS, TASKS_PER_THREAD, _grid, _share
from .simd import LANES, given, load, store, whole_vectors

FEWEST_ROWS = 4  # of a task, which also projects the rows above and below them


@Kernel
def _forward(task, arguments):
    (plain, gate, inner, last), weights, x, y, (height, width, down, across), scratch = arguments[0]
    ring, hidden, mixed, a, sums = scratch
    image, dim, size = task // across // down * height, gate.inputs, gate.outputs
    top, bottom = _share(task // across % down, down, height)
    left, right = _share(task % across, across, width)
    start, end, padded = max(left - 1, 0), min(right + 1, width), whole_vectors(size)
    projected, line = max(top - 1, 0), (COLUMNS + 2) * padded
    for i in range(top, bottom):
        while projected < min(i + 2, height):
            source = x + ((image + projected) * width + start) * dim
            apply_layer(gate, source, hidden, x, False, end - start, a, sums)
            for c in range(0, (end - start) * size, LANES):
                store(hidden + c, gelu(load(hidden + c))[0])
            activate(inner, hidden, ring + projected % 3 * line, end - start)
            projected += 1
        up, below = ((i + 2) % 3 - i % 3) * line, ((i + 1) % 3 - i % 3) * line
        slot = ring + (i % 3 * line - i * below)
        rows = Image(slot, 0, up, below, padded, height, end - start, size)
        place = ((image + i) * width + left) * dim
        apply_layer(plain, x + place, hidden, x, False, right - left, a, sums)
        for j in range(0, right - left, RUN):  # a whole run ends with a vector
            count, target = min(RUN, right - left - j), hidden + j * size
            convolve(rows, i, left - start + j, count, weights, mixed, False)
            for c in range(0, count * size, LANES):
                store(target + c, gelu(load(target + c))[0] * load(mixed + c))
        apply_layer(last, hidden, y + place, x + place, given(gate.gain), right - left, a, sums)


def _why_not(
    x: Tensor, norm: Norm | None, fc1: tuple[Linear, Linear], inner: Norm, conv: Conv, fc2: Linear
) -> str | None:
    if torch.is_grad_enabled():
        return "a backward pass needs the hidden layer"
    size, whole = len(fc1[0].weight), Padding(1, 1)
    if x.ndim != 4 or len(fc1[1].weight) != size or len(fc2.weight) != x.shape[3]:
        return "the weights don't match the channels"
    reason = why_not_layer(x, norm, fc1[0], whole) or why_not_layer(x, norm, fc1[1], whole)
    return reason or why_not_layer(x, inner, fc2, whole, size) or why_not_taps(x, conv, size)


@CPU.kernel("spatial_gate_mlp", _why_not)
def _run(
    x: Tensor, norm: Norm | None, fc1: tuple[Linear, Linear], inner: Norm, conv: Conv, fc2: Linear
) -> Tensor:
    plain, gate = (packed_layer(*layer_parameters(norm, half)) for half in fc1)
    last, size = packed_layer(*layer_parameters(None, fc2)), gate.outputs
    before, gain, shift, *_ = layer_parameters(inner, fc2)
    layers = plain, gate, Layer(size, 0, before, dense(gain), dense(shift), None, None), last
    (batch, height, width), (down, across), y = x.shape[:3], _grid(x), new(x, *x.shape)
    # No pixel's result depends on how the map is shared out.
    wanted = -(-TASKS_PER_THREAD * torch.get_num_threads() // (batch * across))
    down = max(down, min(wanted, height // FEWEST_ROWS))
    line = (COLUMNS + 2) * whole_vectors(size)
    scratch = (*map(Scratch, (3 * line, line, RUN * size)), *layer_scratch(gate, last))
    weights, shape = taps(conv.weight, conv.bias), (height, width, down, across)
    _forward(batch * down * across, layers, weights, x.contiguous(), y, shape, scratch)
    return y
