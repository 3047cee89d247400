"""Depthwise 3×3 convolution, with Restormer's gate. A program walks down a strip of the map."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...fusion.padding import Padding
from ...fusion.weights import Conv
from ...ops.precision import compute_dtype
from ..eager import first_order
from .backend import RIVALS_TORCH, TRITON, why_not_kernel
from .runtime import (
    Constants,
    cdiv,
    gelu,
    gelu_slope,
    launch,
    load_rows,
    splits_for,
    store_rows,
    unpadded,
    zeros,
)
from .sums import total_of


@dataclass(frozen=True)
class DepthwisePlan(Constants):
    real: int
    size: int
    padded: int
    width: int
    gated: bool
    flipped: bool = False
    columns: int = 8
    channels: int = 64
    stages: int = 6

    @property
    def outputs(self) -> int:
        return self.width // 2 if self.gated else self.width


@triton.jit
def _strip(H, W, rows, strips, P: tl.constexpr):
    """This program's first channel, its columns, its first row, and its image's first row."""
    CHUNKS: tl.constexpr = -(-P.outputs // P.channels)
    first, job = tl.program_id(0) % CHUNKS * P.channels, tl.program_id(0) // CHUNKS
    across = tl.cdiv(W, P.columns)
    x = job % across * P.columns + tl.arange(0, P.columns)
    return first, x, job // across % strips * rows, (job // (across * strips)).to(tl.int64) * H, job


@triton.jit
def _load_filter(Weight, Bias, first, P: tl.constexpr):
    channel = first + tl.arange(0, P.channels)[None, :]
    channel, real = unpadded(channel, P.size, P.padded, P.real)
    taps = ()
    for tap in tl.static_range(9):
        entry = Weight + channel * 9 + (8 - tap if P.flipped else tap)
        taps += (tl.load(entry, real, other=0.0).to(tl.float32),)
    bias = tl.zeros([P.columns, P.channels], tl.float32)
    if Bias is not None:
        bias += tl.load(Bias + channel, real, other=0.0)
    return taps, bias


@triton.jit
def _load_line(X, image, y, x, first, H, W, P: tl.constexpr):
    """Row `y`, shifted by -1, 0 and 1 columns."""
    X += (image + y) * W * P.width
    line = ()
    for shift in tl.static_range(-1, 2):
        valid = (y >= 0) & (y < H) & (x + shift >= 0) & (x + shift < W)
        shifted = load_rows(X, (x + shift) * P.width, valid, first, P.width, P.channels)
        line += (shifted.to(tl.float32),)
    return line


@triton.jit
def _advance(line, taps, bias, above, level):
    """Adds an input row to the output rows that it touches. The one above is then complete."""
    done = above + line[0] * taps[6] + line[1] * taps[7] + line[2] * taps[8]
    above = level + line[0] * taps[3] + line[1] * taps[4] + line[2] * taps[5]
    return done, above, bias + line[0] * taps[0] + line[1] * taps[1] + line[2] * taps[2]


@triton.jit(do_not_specialize=["H", "W", "rows", "strips"])
def _convolve(X, Weight, Bias, DGated, Y, H, W, rows, strips, P: tl.constexpr):
    """Given `DGated`, the gate's gradient, `Y` is the gradient of both of its inputs."""
    DTYPE: tl.constexpr = Y.dtype.element_ty
    first, x, top, image, _ = _strip(H, W, rows, strips, P)
    taps, bias = _load_filter(Weight, Bias, first, P)
    above, level = bias, bias
    if P.gated:
        value_taps, value_bias = _load_filter(Weight, Bias, first + P.outputs, P)
        value_above, value_level = value_bias, value_bias
    for y in tl.range(top - 2, tl.minimum(top + rows, H), num_stages=P.stages):
        line = _load_line(X, image, y + 1, x, first, H, W, P)
        out, above, level = _advance(line, taps, bias, above, level)
        pixel, valid = (image + y) * W, (y >= top) & (x < W)
        if P.gated:
            line = _load_line(X, image, y + 1, x, first + P.outputs, H, W, P)
            value, value_above, value_level = _advance(
                line, value_taps, value_bias, value_above, value_level
            )
        if DGated is None:
            if P.gated:
                out = gelu(out, DTYPE) * value
            store_rows(Y + pixel * P.outputs, x * P.outputs, valid, first, P.outputs, out)
        else:
            Row, DRow = Y + pixel * P.width, DGated + pixel * P.outputs
            grad = load_rows(DRow, x * P.outputs, valid, first, P.outputs, P.channels)
            dgate = grad * value * gelu_slope(out, DTYPE)
            store_rows(Row, x * P.width, valid, first, P.outputs, dgate)
            store_rows(
                Row + P.outputs, x * P.width, valid, first, P.outputs, grad * gelu(out, DTYPE)
            )


@triton.jit(do_not_specialize=["H", "W", "rows", "strips"])
def _filter_gradient(X, DY, Partial, H, W, rows, strips, P: tl.constexpr):
    """`Partial` is (strips of all images, 10, channels): the nine taps, then the bias."""
    first, x, top, image, job = _strip(H, W, rows, strips, P)
    totals, end = zeros(10, P.columns, P.channels), tl.minimum(top + rows, H)
    above, level = zeros(2, P.columns, P.channels)
    for y in tl.range(top - 1, end + 1, num_stages=P.stages):
        line = _load_line(X, image, y, x, first, H, W, P)
        Row, valid = DY + (image + y + 1) * W * P.width, (y + 1 < end) & (x < W)
        below = load_rows(Row, x * P.width, valid, first, P.width, P.channels).to(tl.float32)
        grads, updated = (below, level, above), ()
        for tap in tl.static_range(9):
            updated += (totals[tap] + grads[tap // 3] * line[tap % 3],)
        totals = updated + (totals[9] + below,)
        # Triton won't pipeline a loop that hands a value on untouched.
        above, level = tl.where(y < top, 0.0, level), below
    channel, real = unpadded(first + tl.arange(0, P.channels), P.size, P.padded, P.real)
    for tap in tl.static_range(10):
        entry = Partial + (job.to(tl.int64) * 10 + tap) * P.real + channel
        tl.store(entry, tl.sum(totals[tap], 0), real)


def _strips(x: Tensor, plan: DepthwisePlan) -> tuple[int, int, tuple[int, ...]]:
    """How many strips there are, the programs for them, and the sizes that a kernel takes."""
    batch, height, width, _ = x.shape
    jobs, chunks = batch * cdiv(width, plan.columns), cdiv(plan.outputs, plan.channels)
    rows = cdiv(height, splits_for(x, jobs * chunks, 8, cdiv(height, 16)))
    strips = cdiv(height, rows)
    return jobs * strips, jobs * strips * chunks, (height, width, rows, strips)


def _run(
    x: Tensor, weight: Tensor, bias: Tensor | None, dgated: Tensor | None, plan: DepthwisePlan
) -> Tensor:
    y = x.new_empty(*x.shape[:3], plan.outputs if dgated is None else plan.width)
    _, programs, sizes = _strips(x, plan)
    launch(_convolve, (programs,), x, weight, bias, dgated, y, *sizes, plan)
    return y


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, plan: DepthwisePlan
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.plan = plan
        return _run(x, weight, bias, None, plan)

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        dy = _run(x, weight, bias, dy.contiguous(), ctx.plan) if ctx.plan.gated else dy.contiguous()
        plan = replace(ctx.plan, gated=False, flipped=True)
        strips, programs, sizes = _strips(x, plan)
        partial = x.new_empty(strips, 10, plan.real, dtype=torch.float32)
        launch(_filter_gradient, (programs,), x, dy, partial, *sizes, plan)
        total = total_of(partial)
        dweight, dbias = total[:9].T.reshape(weight.shape), None if bias is None else total[9]
        return _run(dy, weight, None, None, plan), dweight, dbias, None


def _why_not(x: Tensor, conv: Conv, *_: Any) -> str | None:
    return why_not_kernel(x, conv.weight, conv.bias)


@TRITON.kernel("depthwise_conv", _why_not, rivals_torch=RIVALS_TORCH)
def _depthwise_conv(x: Tensor, conv: Conv, padding: Padding, gated: bool) -> Tensor:
    plan = DepthwisePlan(len(conv.weight), *padding, x.shape[-1], gated)
    x, weight = x.to(compute_dtype(x)).contiguous(), conv.weight.contiguous()
    return _Depthwise.apply(x, weight, conv.bias, plan)
