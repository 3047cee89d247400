"""Launches the kernels of sliding and window attention."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...ops.box import Box
from ..custom_op import box_operator
from .backend import TRITON, why_not_dtype, why_not_gradients, why_not_head
from .box_backward import bias_gradient, key_gradient, pair_gradient, query_gradient
from .box_forward import box_forward
from .runtime import block_size, cdiv, launch, pixel_rows, splits_for
from .tiles import BoxPlan


class _Call:
    """The arguments that all kernels of one call share."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, scale: float
    ) -> None:
        batch, height, width, heads, dim = q.shape
        inputs, spacings = zip(*map(pixel_rows, (q, k, v)), strict=True)
        geometry = (box.rows.window, bool(box.sliding), box.rows.offset, box.rows.dilation)
        self.plan = plan = BoxPlan(*geometry, heads, dim, block_size(dim), *spacings)
        if bias is not None:
            margin = (plan.bias_side - bias.shape[-1]) // 2
            bias = (F.pad(bias.float(), (margin,) * 4) if margin else bias.float()).contiguous()
        self.inputs, self.scale = (*inputs, bias), scale
        self.sizes = (height, width, plan.tiles(height), plan.tiles(width))
        self.grids = batch * plan.dilation**2
        self.tiles = self.grids * self.sizes[2] * self.sizes[3]
        row_bytes = plan.block * q.element_size()
        self.stages = 3 if row_bytes <= 128 else 1
        # Just few enough for three programs to share a multiprocessor.
        self.registers = 168 if row_bytes <= 64 and q.element_size() == 2 else None

    def for_each_tile(self, kernel: Any, *tensors: Tensor | None, **options: Any) -> None:
        options["num_stages"] = 1 if self.plan.span == 1 else self.stages
        grid = (self.tiles * self.plan.heads,)
        launch(kernel, grid, *self.inputs, *tensors, *self.sizes, self.scale, self.plan, **options)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    box: Box,
    scale: float,
    out: Tensor | None,
    lse: Tensor | None,
    branch: tuple[Tensor, Tensor, Tensor] | None = None,
) -> None:
    """`branch` is TEA's: its pooled keys and values, alpha, and the tensor for the sum."""
    cells = branch[0].shape[2] if branch else 0
    tensors = (out, lse, *(branch or (None,) * 3))
    _Call(q, k, v, bias, box, scale).for_each_tile(box_forward, *tensors, CELLS=cells)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    box: Box,
    scale: float,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    grads: tuple[Tensor, ...],
    gain: Tensor | None = None,
) -> Tensor | None:
    call = _Call(q, k, v, bias, box, scale)
    plan, dqkv = call.plan, grads[0]
    if plan.slots == 1 and not plan.sliding:
        pair_tensors: tuple[Tensor | None, ...] = (None, lse, dlse, dout, dqkv)
    else:
        softmax = lse.new_empty(*lse.shape, 2)
        call.for_each_tile(query_gradient, out, lse, dout, dlse, gain, dqkv, softmax)
        call.for_each_tile(key_gradient, softmax, dout, gain, dqkv, maxnreg=call.registers)
        if bias is None:
            return None
        pair_tensors = (softmax, None, None, dout, None)

    waves, registers = (2, None) if plan.slots == 1 else (9, call.registers)
    splits = splits_for(q, plan.heads * plan.span**2, waves, cdiv(call.tiles, 4))
    programs = plan.heads * plan.slots**2 * splits
    partial = lse.new_empty(programs, 16, 16)
    arguments = (*call.inputs, *pair_tensors, partial, *call.sizes, scale, call.grids, splits, plan)
    launch(pair_gradient, (programs,), *arguments, num_stages=call.stages, maxnreg=registers)
    if bias is None:
        return None
    dbias, side = bias.new_empty(bias.shape), bias.shape[-1]
    launch(
        bias_gradient, (plan.heads * side,), partial, gain, dbias, splits, plan, block_size(side)
    )
    return dbias


def why_not(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, scale: float, *_: Any
) -> str | None:
    if box is not None and not (box.plain and q.shape == v.shape):
        return "it takes only square windows without a halo, and q, k and v of one shape"
    if not 1e-6 < scale < 1e6:
        return f"its mask needs a scale between 1e-6 and 1e6, not {scale}"
    return why_not_dtype(q.dtype) or why_not_head(q) or why_not_gradients(q, k, v, bias)


TRITON.kernel("box_attention", why_not)(box_operator("triton", forward, backward))
