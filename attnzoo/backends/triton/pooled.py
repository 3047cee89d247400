"""Downsampled attention, alone or fused with sliding attention as in TEA."""

from typing import Any

import torch
from torch import Tensor

from ...ops.box import Box
from ..eager import first_order
from . import box as sliding
from .backend import TRITON, why_not_gradients, why_not_kernel
from .pooled_kernels import pool, pooled_backward, pooled_forward, unpool
from .runtime import block_size, cdiv, launch, pixel_pair, pixel_rows, splits_for
from .sums import total_of

LARGEST_GRID = 8


def _pool(k: Tensor, v: Tensor, grid: int) -> Tensor:
    batch, height, width, heads, dim = k.shape
    k, v, spacing = pixel_pair(k, v)
    jobs = (batch * 2 * grid**2, cdiv(heads * dim, 64))
    splits = splits_for(k, jobs[0] * jobs[1], 4, height * width // (128 * grid**2))
    partial = k.new_empty(splits, batch, 2, grid**2, heads, dim, dtype=torch.float32)
    launch(pool, (*jobs, splits), k, v, partial, height, width, spacing, heads * dim, grid, 64)
    return total_of(partial)


class _Pooled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        alpha: Tensor | None,
        box: Box | None,
        scale: float,
        grid: int,
        training: bool,
    ) -> Tensor:
        batch, height, width, heads, dim = q.shape
        q, spacing = pixel_rows(q)
        pooled, out, local, lse = _pool(k, v, grid), q.new_empty(q.shape), None, None
        ctx.constants = (spacing, grid**2, heads, dim, block_size(dim))
        if box is None or alpha is None:
            pixels, tiles = height * width, cdiv(height * width, 64)
            arguments = (q, pooled, out, pixels, tiles, scale, *ctx.constants)
            launch(pooled_forward, (batch * tiles * heads,), *arguments)
        else:
            if training:
                local, lse = torch.empty_like(out), pooled.new_empty(batch, heads, height, width)
            sliding.forward(q, k, v, bias, box, scale, local, lse, (pooled, alpha, out))
        ctx.save_for_backward(q, k, v, bias, alpha, pooled, local, lse)
        ctx.box, ctx.scale, ctx.grid = box, scale, grid
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias, alpha, pooled, local, lse = ctx.saved_tensors
        batch, height, width, heads, dim = q.shape
        dout, dqkv = dout.contiguous(), q.new_empty(batch, height, width, 3, heads, dim)
        fused, dbias, tiles = local is not None, None, cdiv(height * width, 64)
        if fused:
            inputs = (q, k, v, bias, ctx.box, ctx.scale)
            dbias = sliding.backward(*inputs, local, lse, dout, None, dqkv.unbind(3), alpha)
        splits = splits_for(q, batch * heads, 4, tiles)
        partial = pooled.new_empty(splits, *pooled.shape)
        dalpha = pooled.new_empty(batch * heads * splits, 2)
        tensors = (q, pooled, local, alpha, dout, dqkv, partial, dalpha)
        arguments = (*tensors, height * width, ctx.scale, *ctx.constants)
        stages = 2 if ctx.grid <= 4 else 1  # see `dot`: 64 keys make the products asynchronous
        launch(pooled_backward, (batch * heads, splits), *arguments, num_stages=stages)
        constants = (heads * dim, ctx.grid, block_size(ctx.grid**2), 64, fused)
        programs = (batch * tiles, cdiv(heads * dim, 64), 2)
        launch(unpool, programs, total_of(partial), dqkv, height, width, tiles, *constants)
        return *dqkv.unbind(3), dbias, total_of(dalpha) if fused else None, None, None, None, None


def _why_not(
    q: Tensor, k: Tensor, v: Tensor, bias: Any, box: Any, scale: float, grid: int, alpha: Any
) -> str | None:
    if grid > LARGEST_GRID:
        return f"its grid is at most {LARGEST_GRID}"
    if not q.shape == k.shape == v.shape:
        return "it takes only q, k and v of one shape"
    return (
        why_not_kernel(q, k, v, bias)
        or why_not_gradients(q, k, v, bias, alpha, cost=2 if grid > 4 else 1)
        or sliding.why_not(q, k, v, bias, box, scale)
    )


@TRITON.kernel("tea_attention", _why_not)
def _tea(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    box: Box | None,
    scale: float,
    grid: int,
    alpha: Tensor | None,
) -> Tensor:
    return _Pooled.apply(q, k, v, bias, alpha, box, scale, grid, torch.is_grad_enabled())


def _why_not_downsampled(q: Tensor, k: Tensor, v: Tensor, scale: float, grid: int) -> str | None:
    return _why_not(q, k, v, None, None, scale, grid, None)


@TRITON.kernel("downsampled_attention", _why_not_downsampled)
def _downsampled(q: Tensor, k: Tensor, v: Tensor, scale: float, grid: int) -> Tensor:
    return _tea(q, k, v, None, None, scale, grid, None)
