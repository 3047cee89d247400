"""`channel_attention`: one pass sums products over the pixels, and one mixes the channels."""

import torch.nn.functional as F
from torch import Tensor

from ..custom_op import dense_heads
from ..eager import dense
from ..gram import channel_operator
from .backend import CPU, why_not_float32
from .launch import Kernel, Scratch, new, share_count, strided, sum_in_order
from .product import STRIP, multiply
from .simd import (
    LANES,
    add_to,
    given,
    inline,
    load,
    load_first,
    splat,
    store,
    store_first,
    whole_vectors,
)


@inline
def _head(x, image, start, head):
    """Of a `strided` (B, pixels, heads, size): a pointer, and the step to the next pixel."""
    return x[0] + (image * x[1] + start * x[2] + head * x[3]), x[2]


@Kernel
def _sum_products(task, arguments):
    a, b, (batch, pixels, heads, size), shares, sums, strip = arguments[0]
    image, share, padded = task % batch, task // batch, whole_vectors(size)
    end = pixels * (share + 1) // shares
    for start in range(pixels * share // shares, end, STRIP):
        count = min(STRIP, end - start)
        for head in range(heads):
            left, left_step = _head(a, image, start, head)
            right, right_step = _head(b, image, start, head)
            target = sums + (task * heads + head) * (size + 2) * padded
            for c in range(0, size, LANES):
                a_squares = b_squares = splat(sums, 0)
                for i in range(count):
                    x = load_first(left + (i * left_step + c), size - c)
                    y = load_first(right + (i * right_step + c), size - c)
                    store(strip + (i * padded + c), y)
                    a_squares, b_squares = a_squares + x * x, b_squares + y * y
                add_to(target + (size * padded + c), a_squares)
                add_to(target + ((size + 1) * padded + c), b_squares)
            multiply(
                (target, padded), (left, 1, left_step), (strip, padded), (size, size, count), True
            )


@Kernel
def _mix_strip(task, arguments):
    x, matrices, other, gains, (_, pixels, heads, size), y, strip = arguments[0]
    strips, padded = (pixels + STRIP - 1) // STRIP, whole_vectors(size)
    image, start = task // strips, task % strips * STRIP
    count = min(STRIP, pixels - start)
    for head in range(heads):
        source, step = _head(x, image, start, head)
        matrix = matrices + (image * heads + head) * size * padded
        multiply((strip, padded), (source, step, 1), (matrix, padded), (count, size, size), False)
        source, step = _head(other, image, start, head)
        for i in range(count):
            target = y + ((image * pixels + start + i) * heads + head) * size
            for c in range(0, size, LANES):
                value = load(strip + (i * padded + c))
                if given(gains):
                    gain = load_first(gains + ((image * heads + head) * size + c), size - c)
                    value += gain * load_first(source + (i * step + c), size - c)
                store_first(target + c, size - c, value)


def _products(a: Tensor, b: Tensor) -> Tensor:
    """(B, heads, size + 2, size): aᵀb, then the sums of a² and of b²."""
    batch, pixels, heads, size = a.shape
    shares, padded = share_count(-(-pixels // STRIP), 16), whole_vectors(size)
    sums = a.new_zeros(shares, batch, heads, size + 2, padded)
    strip = Scratch(STRIP * padded)
    _sum_products(shares * batch, strided(a), strided(b), tuple(a.shape), shares, sums, strip)
    return sum_in_order(sums, size)


def _mix(x: Tensor, matrices: Tensor, other: Tensor, gains: Tensor | None) -> Tensor:
    """x·matrices + other ⊙ gains, for each head."""
    batch, pixels, _, size = x.shape
    y, strip = new(x, *x.shape), Scratch(STRIP * whole_vectors(size))
    padded = F.pad(matrices, (0, -size % LANES)).contiguous()
    tasks = batch * -(-pixels // STRIP)
    _mix_strip(tasks, strided(x), padded, strided(other), dense(gains), tuple(x.shape), y, strip)
    return y


def _tokens(x: Tensor) -> Tensor:
    return dense_heads(x.flatten(1, 2))


def _map_products(a: Tensor, b: Tensor) -> Tensor:
    return _products(_tokens(a), _tokens(b))


def _map_mix(
    x: Tensor, matrix: Tensor, own: Tensor | None = None, gain: Tensor | None = None
) -> Tensor:
    tokens = _tokens(x)
    return _mix(tokens, matrix.mT, tokens if own is None else _tokens(own), gain).view(x.shape)


def _why_not(
    q: Tensor, k: Tensor, v: Tensor, temperature: Tensor, bias: Tensor | None
) -> str | None:
    if reason := why_not_float32(q, k, v, temperature):
        return reason
    fits = q.ndim == 5 and q.shape == k.shape == v.shape and temperature.shape == q.shape[3:4]
    return None if fits else "q, k, v and the temperature don't match"


CPU.kernel("channel_attention", _why_not)(channel_operator(_map_products, _map_mix))
