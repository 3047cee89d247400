"""3×3 convolution in half precision, with its bias, pixel shuffle and residual in one pass.

The backward pass is cuDNN's, whose sums may come in any order.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ...fusion.weights import Conv
from ...ops.precision import HALF, compute_dtype
from ..eager import dense, first_order
from .backend import RIVALS_TORCH, TRITON, why_not_weights
from .matmul import tile_for
from .matmul_kernels import accumulate
from .runtime import Constants, cdiv, load_rows, zeros
from .sums import total_of


@dataclass(frozen=True)
class ConvPlan(Constants):
    """Outputs are ordered by their place in the shuffle, so that it moves whole pixels."""

    inputs: int
    real_outputs: int
    outputs: int
    shuffle: int

    @property
    def channels(self) -> int:
        return self.outputs // self.shuffle**2

    @property
    def aligned_outputs(self) -> int:
        return self.outputs + -self.outputs % 8


@triton.jit(do_not_specialize=["H", "W", "pixels"])
def _convolve3x3(X, Matrix, Bias, Residual, Y, H, W, pixels, P: tl.constexpr, T: tl.constexpr):
    TILES: tl.constexpr = -(-P.outputs // (T.parts * T.columns))
    STEPS: tl.constexpr = -(-P.inputs // T.depth)
    start, lane = tl.program_id(0) // TILES * T.rows, tl.arange(0, T.rows)
    left, pixel = tl.program_id(0) % TILES * (T.parts * T.columns), start + lane
    y, x, valid = pixel // W % H, pixel % W, pixel < pixels
    totals = zeros(T.parts, T.rows, T.columns)
    for i in range(9 * STEPS):
        tap, k = i // STEPS, i % STEPS * T.depth
        dy, dx = tap // 3 - 1, tap % 3 - 1
        inside = valid & (y + dy >= 0) & (y + dy < H) & (x + dx >= 0) & (x + dx < W)
        Shifted = X + (start + dy * W + dx).to(tl.int64) * P.inputs
        inputs = load_rows(Shifted, lane * P.inputs, inside, k, P.inputs, T.depth)
        column = tap * P.inputs + k
        totals = accumulate(totals, inputs, Matrix, left, column, P.outputs, 9 * P.inputs)

    RUN: tl.constexpr = P.shuffle * P.channels  # adjacent outputs that stay adjacent
    corner = ((pixel - x).to(tl.int64) * P.shuffle + x)[:, None] * RUN
    for i in tl.static_range(T.parts):
        output, result = left + i * T.columns + tl.arange(0, T.columns)[None, :], totals[i]
        place, stored = corner + output // RUN * W * RUN + output % RUN, output < P.outputs
        if Bias is not None:
            original = output % P.channels * (P.shuffle * P.shuffle) + output // P.channels
            result += tl.load(Bias + original, stored & (original < P.real_outputs), other=0.0)
        if Residual is not None:
            result += tl.load(Residual + place, valid[:, None] & stored, other=0.0)
        tl.store(Y + place, result, valid[:, None] & stored)


def _real_part(arranged: Tensor, plan: ConvPlan) -> Tensor:
    """The real outputs along the first axis, as a view in the parameters' order."""
    by_place = arranged[: plan.outputs].unflatten(0, (plan.shuffle**2, plan.channels))
    return by_place[:, : plan.real_outputs // plan.shuffle**2].transpose(0, 1)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        plan: ConvPlan,
        dtype: torch.dtype,
    ) -> Tensor:
        batch, height, width, _ = x.shape
        matrix = x.new_zeros(plan.aligned_outputs, 3, 3, plan.inputs).permute(0, 3, 1, 2)
        real = _real_part(matrix, plan)[:, :, : weight.shape[1]]
        real.copy_(weight.unflatten(0, real.shape[:2]))
        size = (height * plan.shuffle, width * plan.shuffle)
        y, pixels = x.new_empty(batch, *size, plan.channels, dtype=dtype), batch * height * width
        tile = tile_for("conv", plan.outputs, plan.inputs)
        programs = (cdiv(pixels, tile.rows) * tile.across(plan.outputs),)
        tile.launch(
            _convolve3x3, programs, x, matrix, bias, residual, y, height, width, pixels, plan
        )
        ctx.save_for_backward(x, matrix, weight)
        ctx.plan = plan
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, matrix, weight), plan = ctx.saved_tensors, ctx.plan
        batch, height, width, _ = x.shape
        runs = dy.to(x.dtype).reshape(batch, height, plan.shuffle, width, -1)
        grad = runs.transpose(2, 3).flatten(3).contiguous()
        if plan.aligned_outputs > plan.outputs:
            grad = F.pad(grad, (0, plan.aligned_outputs - plan.outputs))
        maps = (grad.permute(0, 3, 1, 2), x.permute(0, 3, 1, 2))
        dx, dmatrix, _ = torch.ops.aten.convolution_backward(
            *maps, matrix, None, (1, 1), (1, 1), (1, 1), False, (0, 0), 1, (True, True, False)
        )
        dweight, real = weight.new_empty(weight.shape), _real_part(dmatrix, plan)
        dweight.unflatten(0, real.shape[:2]).copy_(real[:, :, : weight.shape[1]])
        _, _, biased, with_residual, *_ = ctx.needs_input_grad
        dbias = _real_part(total_of(grad.flatten(0, 2)), plan).flatten() if biased else None
        return dx.permute(0, 2, 3, 1), dweight, dbias, dy if with_residual else None, None, None


def _why_not(x: Tensor, conv: Conv, *_: Any) -> str | None:
    if x.dtype not in HALF or x.dtype != compute_dtype(x) or x.shape[-1] % 8:
        return "it takes half precision, with a multiple of 8 channels"
    if conv.groups > 1 or conv.weight.shape[1] > x.shape[-1]:
        return "it takes a dense convolution that fits its input"
    return why_not_weights(x, conv.weight, conv.bias)


@TRITON.kernel("convolve", _why_not, rivals_torch=RIVALS_TORCH, repeatable_gradients=False)
def _convolve(x: Tensor, conv: Conv, shuffle: int, residual: Tensor | None, exact: bool) -> Tensor:
    outputs = len(conv.weight)
    plan = ConvPlan(
        x.shape[-1], outputs, outputs if residual is None else residual.shape[3], shuffle
    )
    dtype = conv.weight.dtype if exact else x.dtype
    dtype = dtype if residual is None else torch.promote_types(dtype, residual.dtype)
    return _Convolve.apply(x.contiguous(), conv.weight, conv.bias, dense(residual), plan, dtype)
