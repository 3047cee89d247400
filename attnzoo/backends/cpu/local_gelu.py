"""`gelu_and_local`, without gradients. One vector of a patch's channels stays in cache."""

import torch
from torch import Tensor

from .backend import CPU, why_not_float32
from .depthwise import taps
from .elementary import gelu
from .launch import Kernel, Scratch, new
from .simd import LANES, inline, load, load_first, prefetch, store, store_first

SIDE = 5  # of the kernel
ROWS, COLUMNS = 16, 24  # of a patch
LINE = (COLUMNS + SIDE - 1) * LANES


@inline
def _four(source, weights, bias):
    """The convolution at four adjacent pixels, which share their loads."""
    a = b = c = d = bias
    for i in range(SIDE):
        row = source + i * LINE
        p, q, r = load(row), load(row + LANES), load(row + 2 * LANES)
        for j in range(SIDE):
            s, weight = load(row + (j + 3) * LANES), load(weights + (i * SIDE + j) * LANES)
            a, b, c, d = a + p * weight, b + q * weight, c + r * weight, d + s * weight
            p, q, r = q, r, s
    return a, b, c, d


@Kernel
def _forward(task, arguments):
    x, all_weights, y, (height, width, size, down, across), patch, weights = arguments[0]
    top, left, half = task // across % down * ROWS, task % across * COLUMNS, SIDE // 2
    rows, columns = min(ROWS, height - top), min(COLUMNS, width - left)
    corner = ((task // across // down * height + top) * width + left) * size
    for c in range(0, size, LANES):
        for tap in range(SIDE * SIDE + 1):
            store(weights + tap * LANES, load_first(all_weights + (tap * size + c), size - c))
        for i in range(-half, rows + half):
            for j in range(-half, columns + half):
                inside = 0 <= top + i < height and 0 <= left + j < width
                source = x + (corner + (i * width + j) * size + c)
                prefetch(source + 2 * LANES)
                value = gelu(load_first(source, size - c if inside else 0))[0]
                store(patch + ((i + half) * LINE + (j + half) * LANES), value)
        for i in range(rows):
            for j in range(0, columns, 4):
                source = patch + (i * LINE + j * LANES)
                sums = _four(source, weights, load(weights + SIDE * SIDE * LANES))
                for k in range(4):
                    value = load(source + (half * LINE + (half + k) * LANES)) + gelu(sums[k])[0]
                    target = y + (corner + (i * width + j + k) * size + c)
                    prefetch(target + 2 * LANES)
                    store_first(target, size - c if j + k < columns else 0, value)


def _why_not(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    if torch.is_grad_enabled():
        return "a backward pass needs the convolution's result"
    fits = x.ndim == 4 and weight.shape == (x.shape[3], 1, SIDE, SIDE)
    fits = fits and (bias is None or bias.shape == x.shape[3:])
    return why_not_float32(x, weight, bias) if fits else "it takes a 5×5 kernel for each channel"


@CPU.kernel("gelu_and_local", _why_not)
def _run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (batch, height, width, size), y = x.shape, new(x, *x.shape)
    down, across = -(-height // ROWS), -(-width // COLUMNS)
    scratch = Scratch((ROWS + SIDE - 1) * LINE), Scratch((SIDE * SIDE + 1) * LANES)
    shape = height, width, size, down, across
    _forward(batch * down * across, x.contiguous(), taps(weight, bias), y, shape, *scratch)
    return y
