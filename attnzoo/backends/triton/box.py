"""Launches the kernels of sliding and window attention."""

from typing import Any

from torch import Tensor

from ...ops.box import Box
from ..custom_op import box_operator
from .backend import TRITON, why_not_dtype, why_not_gradients, why_not_head
from .box_backward import key_gradient, pair_gradient, query_gradient
from .box_bias import gradient_of, table_of
from .box_forward import box_forward
from .box_plan import BoxPlan, Layout, box_plans
from .runtime import cdiv, launch, pixel_rows, splits_for


class _Call:
    """The arguments that all kernels of one call share."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, scale: float
    ) -> None:
        maps, spacings = zip(*map(pixel_rows, (q, k, v)), strict=True)
        layouts = [Layout(x.shape[4], n) for x, n in zip(maps, spacings, strict=True)]
        # A tile has at most 16 rows, of pixels that are at most three times as wide once packed.
        pixels = 16 * (box.rows.dilation * max(q.shape[2], k.shape[2]) + box.columns.dilation)
        vast = pixels * 3 * max(spacings) >= 2**31
        self.packed = q.shape == k.shape == v.shape
        plan, self.inverse = box_plans(box, q.shape[3], *layouts, self.packed, vast)
        self.plan = plan
        self.inputs, self.scale = (*maps, None if bias is None else table_of(bias, plan)), scale
        self.query_sides, self.key_sides = q.shape[1:3], k.shape[1:3]
        self.grids = len(q) * plan.y.dilation * plan.x.dilation
        row_bytes = max(plan.q.block, plan.v.block) * q.element_size()
        self.stages = 3 if row_bytes <= 128 else 1
        # Just few enough for three programs to share a multiprocessor.
        self.registers = 168 if row_bytes <= 64 and q.element_size() == 2 else None

    def sizes(self, plan: BoxPlan) -> tuple[int, int, int, int]:
        """The sides of the map that this plan tiles, in pixels and then in tiles."""
        height, width = self.key_sides if plan.y.inverse else self.query_sides
        return height, width, plan.y.tiles(height), plan.x.tiles(width)

    def for_each_tile(
        self, kernel: Any, plan: BoxPlan, *tensors: Tensor | None, **options: Any
    ) -> None:
        options["num_stages"] = 1 if plan.visits == 1 else self.stages
        sizes = self.sizes(plan)
        grid = (self.grids * sizes[2] * sizes[3] * plan.heads,)
        launch(kernel, grid, *self.inputs, *tensors, *sizes, self.scale, plan, **options)

    def for_each_slot(self, lse: Tensor, *tensors: Tensor | None) -> Tensor:
        """Launches `pair_gradient`, and returns its patches."""
        plan, sizes = self.plan, self.sizes(self.plan)
        (y, x), (rows, columns) = (plan.y, plan.x), sizes[2:]
        most = y.most_pairs(rows) * x.most_pairs(columns)
        full_slots = cdiv(plan.visits * rows * columns, most)
        waves, registers = (2, None) if y.slots == x.slots == 1 else (9, self.registers)
        splits = splits_for(lse, plan.heads * full_slots, waves, cdiv(self.grids * most, 4))
        partial = lse.new_empty(plan.heads, y.slots, x.slots, splits, plan.patch)
        shares = (self.grids, splits, cdiv(self.grids * most, splits))
        arguments = (*self.inputs, *tensors, partial, *sizes, self.scale, *shares, plan)
        programs = (partial.shape[:4].numel(),)
        launch(pair_gradient, programs, *arguments, num_stages=self.stages, maxnreg=registers)
        return partial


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
    call = _Call(q, k, v, bias, box, scale)
    call.for_each_tile(box_forward, call.plan, *tensors, CELLS=cells)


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
    plan = call.plan
    # One pointer to packed gradients takes fewer registers than three, and its alignment is known.
    dqkv = (grads[0], None, None) if call.packed else grads
    if plan.one_tile:
        partial = call.for_each_slot(lse, None, lse, dlse, dout, *dqkv)
    else:
        softmax = lse.new_empty(*lse.shape, 2)
        call.for_each_tile(query_gradient, plan, out, lse, dout, dlse, gain, dqkv[0], softmax)
        options = {"FORWARD": plan, "maxnreg": call.registers}
        call.for_each_tile(key_gradient, call.inverse, softmax, dout, gain, *dqkv, **options)
        if bias is None:
            return None
        partial = call.for_each_slot(lse, softmax, None, None, dout, None, None, None)
    return None if bias is None else gradient_of(bias, partial, gain, plan)


def why_not(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, scale: float, *_: Any
) -> str | None:
    if not 1e-6 < scale < 1e6:
        return f"its mask needs a scale between 1e-6 and 1e6, not {scale}"
    wider = q if q.shape[4] >= v.shape[4] else v
    return why_not_dtype(q.dtype) or why_not_head(wider) or why_not_gradients(wider, q, k, v, bias)


TRITON.kernel("box_attention", why_not)(box_operator("triton", forward, backward))
