"""`windowed_channel_attention`, without gradients. A task reads one set of pixels where it lies."""

import math

import torch
from torch import Tensor

from ...ops.channel import EPSILON
from .attention_kernels import exponentiate
from .backend import CPU, why_not_float32
from .launch import Kernel, Scratch, new
from .product import STRIP, multiply
from .simd import (
    LANES,
    add_to,
    fill,
    inline,
    load,
    load_first,
    prefetch_run,
    splat,
    store,
    store_first,
    where,
    whole_vectors,
)


@Kernel
def _forward(task, arguments):
    x, temperature, y, (height, width, heads, size), layout, (sums, strip) = arguments[0]
    down, across, apart, rows, columns, step = layout
    corner = (task // across // down * height + task // across % down * apart) * width
    corner += task % across * apart
    dim, padded = heads * size, whole_vectors(size)
    next_pixel, area = 3 * dim * step, (size + 2) * padded

    # For each head: keys by queries, then the squared lengths of the queries and of the keys.
    fill(sums, heads * area, 0)
    for i in range(rows):
        for first in range(0, columns, STRIP):
            count, pixel = min(STRIP, columns - first), corner + (i * width + first) * step
            for j in range(count):
                prefetch_run(x + (pixel + (width + j) * step) * 3 * dim, 0, 2 * dim)
            for head in range(heads):
                q, target = x + (pixel * 3 * dim + head * size), sums + head * area
                for c in range(0, size, LANES):
                    q_squares = k_squares = splat(x, 0)
                    for j in range(count):
                        query = load_first(q + (j * next_pixel + c), size - c)
                        key = load_first(q + (j * next_pixel + dim + c), size - c)
                        store(strip + (j * padded + c), query)
                        q_squares, k_squares = q_squares + query * query, k_squares + key * key
                    add_to(target + (size * padded + c), q_squares)
                    add_to(target + ((size + 1) * padded + c), k_squares)
                keys = (q + dim, 1, next_pixel)
                multiply((target, padded), keys, (strip, padded), (size, size, count), True)
    for head in range(heads):
        _softmax(sums + head * area, size, temperature[head])

    for i in range(rows):
        for first in range(0, columns, STRIP):
            count, pixel = min(STRIP, columns - first), corner + (i * width + first) * step
            for j in range(count):
                prefetch_run(x + (pixel + (width + j) * step) * 3 * dim, 2 * dim, 3 * dim)
                prefetch_run(y + (pixel + (width + j) * step) * dim, 0, dim)
            for head in range(heads):
                values = (x + ((3 * pixel + 2) * dim + head * size), next_pixel, 1)
                weights = (sums + head * area, padded)
                multiply((strip, padded), values, weights, (count, size, size), False)
                for j in range(count):
                    target = y + ((pixel + j * step) * dim + head * size)
                    for c in range(0, size, LANES):
                        store_first(target + c, size - c, load(strip + (j * padded + c)))


@inline
def _softmax(sums, size, temperature):
    """Turns one head's products into weights. Each query has a lane."""
    padded = whole_vectors(size)
    inverses = sums + size * padded
    for c in range(size):
        inverses[c] = temperature / max(math.sqrt(inverses[c]), EPSILON)
        inverses[padded + c] = 1 / max(math.sqrt(inverses[padded + c]), EPSILON)
    for c in range(0, size, LANES):
        peak = splat(sums, -math.inf)
        for key in range(size):
            logit = load(sums + (key * padded + c)) * load(inverses + c) * inverses[padded + key]
            store(sums + (key * padded + c), logit)
            peak = where(peak < logit, logit, peak)
        share = 1 / exponentiate(sums + c, size, padded, peak)
        for key in range(size):
            store(sums + (key * padded + c), load(sums + (key * padded + c)) * share)


def _why_not(packed: Tensor, temperature: Tensor, window: int, _: bool) -> str | None:
    if torch.is_grad_enabled():
        return "it has no backward pass"
    fits = packed.shape[3:-1] == (3, *temperature.shape) and temperature.ndim == 1
    if not fits or packed.shape[1] % window or packed.shape[2] % window:
        return "the temperature or the window doesn't match the map"
    return why_not_float32(packed, temperature)


@CPU.kernel("windowed_channel_attention", _why_not)
def _run(packed: Tensor, temperature: Tensor, window: int, across_windows: bool) -> Tensor:
    batch, height, width, _, heads, size = packed.shape
    windows, places = (height // window, width // window, window), (window, window, 1)
    layout = (*places, *windows) if across_windows else (*windows, *places)
    y, padded = new(packed, batch, height, width, heads * size), whole_vectors(size)
    scratch = Scratch(heads * (size + 2) * padded), Scratch(STRIP * padded)
    inputs, shape = (packed.contiguous(), temperature.contiguous()), (height, width, heads, size)
    _forward(batch * layout[0] * layout[1], *inputs, y, shape, layout, scratch)
    return y
