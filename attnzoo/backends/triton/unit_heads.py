"""Scales each head to unit length, or to its gain, in one pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...ops.channel import EPSILON
from ..eager import dense, first_order, why_not_eager
from .backend import TRITON, why_not_dtype, why_not_head
from .runtime import block_size, cdiv, launch, load_rows, pixel_rows, store_rows
from .sums import total_of

LEAST_SQUARE = tl.constexpr(EPSILON**2)


@triton.jit(do_not_specialize=["pixels"])
def _unit_length(
    X, Gain, DY, Y, Partial, pixels,
    SPACING: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Given `DY`, `Y` is the input's gradient, and `Partial` gets a share of the gain's."""
    head, job = tl.program_id(0) % HEADS, (tl.program_id(0) // HEADS).to(tl.int64)
    pixel = job * 64 + tl.arange(0, 64)
    valid, rows = pixel < pixels, (pixel * HEADS + head) * DIM
    x = load_rows(X, pixel * SPACING + head * DIM, valid, 0, DIM, BLOCK).to(tl.float32)
    square = tl.sum(x * x, 1)[:, None]
    inverse = tl.rsqrt(tl.where(square < LEAST_SQUARE, LEAST_SQUARE, square))
    y = x * inverse
    if DY is not None:
        dy = load_rows(DY, rows, valid, 0, DIM, BLOCK).to(tl.float32)
        along = tl.sum(dy * y, 1)[:, None]
        if Gain is not None:
            tl.store(Partial + tl.program_id(0), tl.sum(along))
        y = (dy - y * tl.where(square < LEAST_SQUARE, 0.0, along)) * inverse
    if Gain is not None:
        y *= tl.load(Gain + head).to(tl.float32)
    store_rows(Y, rows, valid, 0, DIM, y)


def _run(x: Tensor, gain: Tensor | None, dy: Tensor | None) -> tuple[Tensor, Tensor]:
    (x, spacing), pixels, (heads, dim) = pixel_rows(x), x.shape[:3].numel(), x.shape[3:]
    y, jobs = x.new_empty(x.shape), cdiv(pixels, 64)
    partial = x.new_empty(0 if dy is None else jobs, heads, dtype=torch.float32)
    constants = (spacing, heads, dim, block_size(dim))
    launch(_unit_length, (jobs * heads,), x, dense(gain), dense(dy), y, partial, pixels, *constants)
    return y, partial


class _UnitHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, gain)
        return _run(x, gain, None)[0]

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None]:
        x, gain = ctx.saved_tensors
        dx, partial = _run(x, gain, dy)
        return dx, total_of(partial) if ctx.needs_input_grad[1] else None


def _why_not(x: Tensor, gain: Tensor | None) -> str | None:
    return why_not_eager(x, gain) or why_not_dtype(x.dtype) or why_not_head(x)


@TRITON.kernel("unit_heads", _why_not)
def _unit_heads(x: Tensor, gain: Tensor | None) -> Tensor:
    return _UnitHeads.apply(x, gain)
