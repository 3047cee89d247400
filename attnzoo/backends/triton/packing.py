"""Stacks three strided maps in one launch, where torch would copy them one by one."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .backend import RIVALS_TORCH, TRITON, why_not_kernel
from .runtime import cdiv, launch, load_rows, pixel_rows, store_rows


@triton.jit(do_not_specialize=["pixels"])
def _stack(
    Q, K, V, Packed, pixels, WIDTH: tl.constexpr,
    Q_SPACING: tl.constexpr, K_SPACING: tl.constexpr, V_SPACING: tl.constexpr,
):  # fmt: skip
    pixel, first = tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32), tl.program_id(1) * 64
    parts = (
        load_rows(Q, pixel * Q_SPACING, pixel < pixels, first, WIDTH, 64),
        load_rows(K, pixel * K_SPACING, pixel < pixels, first, WIDTH, 64),
        load_rows(V, pixel * V_SPACING, pixel < pixels, first, WIDTH, 64),
    )
    for i in tl.static_range(3):
        store_rows(Packed, (pixel * 3 + i) * WIDTH, pixel < pixels, first, WIDTH, parts[i])


def _why_not(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    return "it has no gradient" if torch.is_grad_enabled() else why_not_kernel(q, k, v)


@TRITON.kernel("pack", _why_not, rivals_torch=RIVALS_TORCH)
def _pack(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    parts, spacings = zip(*map(pixel_rows, (q, k, v)), strict=True)
    packed = q.new_empty(*q.shape[:3], 3, *q.shape[3:])
    pixels, width = q.shape[:3].numel(), q.shape[3:].numel()
    launch(_stack, (cdiv(pixels, 32), cdiv(width, 64)), *parts, packed, pixels, width, *spacings)
    return packed
