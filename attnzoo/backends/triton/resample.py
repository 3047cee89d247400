"""Launches the kernels that resample keys and values."""

from typing import Any

import torch
from torch import Tensor

from ..eager import first_order
from .backend import TRITON, why_not_kernel
from .resample_kernels import ResamplePlan, predict_taps, sample, source_gradient
from .runtime import cdiv, launch, pixel_pair
from .sums import total_of

LARGEST_KERNEL, LARGEST_RADIUS = 5, 27


class _Resample(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, k: Tensor, v: Tensor, k_weight: Tensor, v_weight: Tensor, radius: int
    ) -> tuple[Tensor, Tensor]:
        batch, height, width, heads, size = k.shape
        k, v, spacing = pixel_pair(k, v)
        dim, pixels = len(k_weight), batch * height * width
        plan = ResamplePlan(
            dim, dim // heads, size, heads * size, spacing, k_weight.shape[-1], radius
        )
        weights = (k_weight.contiguous(), v_weight.contiguous())
        taps = k.new_empty(2, 2, plan.area, pixels, dtype=torch.float32)
        offsets, outputs = (
            taps.new_empty(2, 2, pixels),
            (k.new_empty(k.shape), k.new_empty(k.shape)),
        )
        launch(predict_taps, (cdiv(pixels, 64), 2), k, v, *weights, taps, pixels, plan, 64)
        arguments = (k, v, taps, offsets, *outputs, None, height, width, pixels, plan, 32, 0)
        launch(sample, (cdiv(pixels, 32), 2), *arguments)
        ctx.save_for_backward(k, v, *weights, offsets)
        ctx.plan = plan
        return outputs

    @staticmethod
    @first_order
    def backward(ctx: Any, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        k, v, k_weight, v_weight, offsets = ctx.saved_tensors
        (batch, height, width), plan = k.shape[:3], ctx.plan
        dk, dv, spacing = pixel_pair(dk, dv)
        sizes, draw = (height, width, offsets.shape[2]), torch.empty_like(offsets)
        arguments = (k, v, None, offsets, dk, dv, draw, *sizes, plan, 32, spacing)
        launch(sample, (cdiv(sizes[2], 32), 2), *arguments)
        rows, columns = cdiv(height, 8), cdiv(width, 8)
        dkv = k.new_empty(batch, height, width, 2, *k.shape[3:])
        partial = offsets.new_empty(batch * rows * columns, 2, *k_weight.shape)
        tensors = (k, v, k_weight, v_weight, offsets, draw, dk, dv, dkv, partial)
        programs = (len(partial), cdiv(plan.width, plan.chunk), 2)
        launch(source_gradient, programs, *tensors, *sizes, rows, columns, plan, spacing)
        return *dkv.unbind(3), *total_of(partial), None


def _why_not(k: Tensor, v: Tensor, weights: Any, radius: int, _: Any) -> str | None:
    if weights[0].shape[-1] > LARGEST_KERNEL or radius > LARGEST_RADIUS:
        return f"its kernel is at most {LARGEST_KERNEL}, and its radius at most {LARGEST_RADIUS}"
    return why_not_kernel(k, v, *weights)


@TRITON.kernel("resample_pair", _why_not)
def _resample_pair(k: Tensor, v: Tensor, weights: Any, radius: int, _: Any) -> tuple[Tensor, ...]:
    return _Resample.apply(k, v, *weights, radius)
