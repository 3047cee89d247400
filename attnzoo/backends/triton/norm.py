"""LayerNorm over a padded stream, for the few that no matrix product can absorb."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...fusion.weights import Norm
from ..eager import first_order
from .backend import RIVALS_TORCH, TRITON, why_not_weights
from .runtime import block_size, cdiv, launch, load_rows, store_rows
from .sums import total_of

WIDEST_NORM = 512
ROWS = 16


@triton.jit(do_not_specialize=["pixels"])
def _normalise(
    X, Gain, Shift, DY, Y, Partial, pixels, eps,
    WIDTH: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Given `DY`, `Y` is the input's gradient, and `Partial` gets a share of the parameters'."""
    job, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    pixel, real = job * ROWS + tl.arange(0, ROWS), channel < DIM
    x = load_rows(X, pixel * WIDTH, pixel < pixels, 0, WIDTH, BLOCK).to(tl.float32)
    gain = tl.load(Gain + channel, real, other=0.0)[None, :]
    x = tl.where(real[None, :], x - tl.sum(x, 1)[:, None] / DIM, 0.0)
    rstd = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
    x *= rstd
    if DY is None:
        y = x * gain
        if Shift is not None:
            y += tl.load(Shift + channel, real, other=0.0)[None, :]
    else:
        dy = load_rows(DY, pixel * WIDTH, pixel < pixels, 0, WIDTH, BLOCK).to(tl.float32)
        tl.store(Partial + job * 2 * DIM + channel, tl.sum(dy * x, 0), real)
        tl.store(Partial + (job * 2 + 1) * DIM + channel, tl.sum(dy, 0), real)
        dy *= gain
        y = (dy - (tl.sum(dy, 1)[:, None] + x * tl.sum(dy * x, 1)[:, None]) / DIM) * rstd
    store_rows(Y, pixel * WIDTH, pixel < pixels, 0, WIDTH, tl.where(real[None, :], y, 0.0))


def _run(
    x: Tensor, gain: Tensor, shift: Tensor | None, dy: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    y, pixels, width = torch.empty_like(x), x.shape[:-1].numel(), x.shape[-1]
    programs = cdiv(pixels, ROWS)
    partial = x.new_empty(0 if dy is None else programs, 2, len(gain), dtype=torch.float32)
    constants = (width, len(gain), ROWS, block_size(width))
    launch(_normalise, (programs,), x, gain, shift, dy, y, partial, pixels, eps, *constants)
    return y, partial


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, shift: Tensor | None, eps: float) -> Tensor:
        ctx.save_for_backward(x, gain, shift)
        ctx.eps = eps
        return _run(x, gain, shift, None, eps)[0]

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, shift = ctx.saved_tensors
        dx, partial = _run(x, gain, shift, dy.contiguous(), ctx.eps)
        dgain, dshift = total_of(partial)
        return dx, dgain, None if shift is None else dshift, None


def why_not_norm(x: Tensor, norm: Norm) -> str | None:
    if not norm.centres:
        return "its norms subtract the mean"
    if not len(norm.weight) <= x.shape[-1] <= WIDEST_NORM:
        return f"its norms fit their input, and are at most {WIDEST_NORM} wide"
    return why_not_weights(x, norm.weight, norm.bias)


@TRITON.kernel("layer_norm", why_not_norm, rivals_torch=RIVALS_TORCH)
def _layer_norm(x: Tensor, norm: Norm) -> Tensor:
    return _LayerNorm.apply(x.contiguous(), norm.weight, norm.bias, norm.eps)
