"""Channel attention as two passes over the map: a Gram matrix, then a mix of the channels."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gram import channel_operator
from .backend import TRITON, why_not_head, why_not_kernel
from .runtime import (
    block_size,
    cdiv,
    dot,
    launch,
    load_rows,
    pixel_rows,
    splits_for,
    store_rows,
    zeros,
)
from .sums import total_of


@triton.jit(do_not_specialize=["pixels"])
def _gram(
    A, B, Partial, pixels, A_SPACING: tl.constexpr, B_SPACING: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One split's share of AᵀB, and in two more rows, of A's and B's squared lengths."""
    head, image = tl.program_id(0) % HEADS, (tl.program_id(0) // HEADS).to(tl.int64)
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    a_squares, b_squares = zeros(2, 16, BLOCK)
    # Not pipelined, for the reason given in `dot`.
    for start in tl.range(tl.program_id(1) * 64, pixels, tl.num_programs(1) * 64, num_stages=1):
        pixel = start + tl.arange(0, 64)
        row, valid = image * pixels + pixel, pixel < pixels
        a = load_rows(A + head * DIM, row * A_SPACING, valid, 0, DIM, BLOCK)
        b = load_rows(B + head * DIM, row * B_SPACING, valid, 0, DIM, BLOCK)
        total = dot(tl.trans(a), b, total)
        a_squares += tl.sum(tl.reshape(a.to(tl.float32) * a, [4, 16, BLOCK]), 0)
        b_squares += tl.sum(tl.reshape(b.to(tl.float32) * b, [4, 16, BLOCK]), 0)
    Partial += (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * (DIM + 2) * DIM
    channel = tl.arange(0, BLOCK)
    store_rows(Partial, channel * DIM, channel < DIM, 0, DIM, total)
    tl.store(Partial + DIM * DIM + channel, tl.sum(a_squares, 0), channel < DIM)
    tl.store(Partial + (DIM + 1) * DIM + channel, tl.sum(b_squares, 0), channel < DIM)


@triton.jit(do_not_specialize=["pixels"])
def _mix(
    X, Matrix, Own, Gain, Y, pixels, X_SPACING: tl.constexpr, OWN_SPACING: tl.constexpr,
    COLUMNS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`COLUMNS` of Y = X·Matrixᵀ + Own·Gain, with a matrix and gains for each image and head."""
    job, first = tl.program_id(0).to(tl.int64), tl.program_id(2) * COLUMNS if COLUMNS < DIM else 0
    head, image, channel = job % HEADS, job // HEADS, first + tl.arange(0, COLUMNS)
    matrix = load_rows(Matrix + job * DIM * DIM, channel * DIM, channel < DIM, 0, DIM, BLOCK)
    # Gradients here can lie below float16's range, so the product is taken at unit size.
    largest = tl.maximum(tl.max(tl.abs(matrix)), 1e-30)
    matrix = tl.trans((matrix / largest).to(X.dtype.element_ty))
    for start in range(tl.program_id(1) * 64, pixels, tl.num_programs(1) * 64):
        pixel = start + tl.arange(0, 64)
        row, valid = image * pixels + pixel, pixel < pixels
        y = dot(load_rows(X + head * DIM, row * X_SPACING, valid, 0, DIM, BLOCK), matrix) * largest
        if Own is not None:
            gain = tl.load(Gain + job * DIM + channel, channel < DIM, other=0.0)[None, :]
            y += gain * load_rows(Own + head * DIM, row * OWN_SPACING, valid, first, DIM, COLUMNS)
        store_rows(Y, (row * HEADS + head) * DIM, valid, first, DIM, y)


def _launch(kernel: Any, grid: tuple[int, ...], x: Tensor, *args: Any) -> None:
    heads, dim = x.shape[3:]
    warps = 8 if dim > 64 else 4
    launch(kernel, grid, x, *args, heads, dim, block_size(dim), num_warps=warps, num_stages=3)


def _sum_products(a: Tensor, b: Tensor) -> Tensor:
    batch, height, width, heads, dim = a.shape
    (a, a_spacing), (b, b_spacing), pixels = pixel_rows(a), pixel_rows(b), height * width
    splits = splits_for(a, batch * heads, 2 if dim > 64 else 4, cdiv(pixels, 256))
    partial = a.new_empty(splits, batch, heads, dim + 2, dim, dtype=torch.float32)
    _launch(_gram, (batch * heads, splits), a, b, partial, pixels, a_spacing, b_spacing)
    return total_of(partial)


def _mixed(x: Tensor, matrix: Tensor, own: Tensor | None = None, gain: Any = None) -> Tensor:
    batch, height, width, heads, dim = x.shape
    y, pixels = x.new_empty(x.shape), height * width
    (x, spacing), (own, own_spacing) = pixel_rows(x), (None, 0) if own is None else pixel_rows(own)
    # A whole float32 matrix of 128 would take 160 KB of shared memory.
    columns = 32 if x.dtype == torch.float32 and dim > 64 else block_size(dim)
    grid = (batch * heads, splits_for(x, batch * heads, 4, cdiv(pixels, 128)), cdiv(dim, columns))
    _launch(_mix, grid, x, matrix.contiguous(), own, gain, y, pixels, spacing, own_spacing, columns)
    return y


def _why_not(
    q: Tensor, k: Tensor, v: Tensor, temperature: Tensor, bias: Tensor | None
) -> str | None:
    return why_not_kernel(q, k, v, temperature) or why_not_head(q)


TRITON.kernel("channel_attention", _why_not)(channel_operator(_sum_products, _mixed))
