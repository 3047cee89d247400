"""The natten package: its compiled kernels on a GPU, and its FlexAttention path on a CPU."""

import natten
import torch
from torch import Tensor

from ..dispatch import register_backend
from ..ops.box import Box, Span
from .eager import needs_gradient
from .external import (
    many_shapes,
    power_of_two_heads,
    why_not_inputs,
    why_not_on_cpu,
    why_not_one_map,
)

LEAST_HEAD_DIM = 32  # for its Hopper and Blackwell kernels


def why_unavailable(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return f"natten doesn't run on {device.type}"
    if device.type == "cuda" and not natten.HAS_LIBNATTEN:
        return "natten's compiled part (libnatten) is missing; see natten.org/install"
    return None


NATTEN = register_backend("natten", why_unavailable)


def _axes(q: Tensor, box: Box) -> list[tuple[Span, int]]:
    return list(zip(box, q.shape[1:3], strict=True))


def _kernel_size(q: Tensor, box: Box) -> tuple[int, ...]:
    """natten refuses a window larger than the map, where ours is the whole side."""
    return tuple(min(span.window, side // span.dilation) for span, side in _axes(q, box))


def _why_not_dense(q: Tensor, k: Tensor, v: Tensor, scale: float) -> str | None:
    if scale == 0:
        return "it reads a scale of 0 as the default"
    return why_not_inputs(q, v) or why_not_on_cpu(q, k, v)


def _why_not_box(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, scale: float, need_lse: bool
) -> str | None:
    sides, axes, kernel = tuple(q.shape[1:3]), _axes(q, box), _kernel_size(q, box)
    if reason := why_not_one_map(box):
        return reason
    if box.rows.halo or box.columns.halo:
        return "it would push a halo inside the map, where ours is cut off"
    if bias is not None:
        return "it has no relative bias; build the block with rel_pos_bias=False"
    if min(kernel) < 2:
        return f"it needs at least 2 keys along each axis, and this window has {kernel}"
    if any(side < span.window * span.dilation and side % span.dilation for span, side in axes):
        return f"the dilated window is larger than the {sides} map, whose sub-grids differ in size"
    cut = (span.shift or side % min(span.window * span.dilation, side) for span, side in axes)
    if not box.sliding and any(cut):
        return "its fixed windows can't be shifted, or cut off at an edge"
    if need_lse and needs_gradient(q, k, v):
        return "its log-sum-exp has no gradient"
    return _why_not_dense(q, k, v, scale)


@NATTEN.kernel("box_attention", _why_not_box)
def _box_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: None, box: Box, scale: float, need_lse: bool
) -> tuple[Tensor, Tensor]:
    kernel = _kernel_size(q, box)
    with many_shapes():
        out, lse = natten.na2d(
            *power_of_two_heads((q, k, v), LEAST_HEAD_DIM),
            kernel_size=kernel,
            stride=1 if box.sliding else kernel,
            dilation=(box.rows.dilation, box.columns.dilation),
            scale=scale,
            return_lse=True,
        )
    return out[..., : v.shape[-1]], lse


@NATTEN.kernel("dense_attention", _why_not_dense)
def _dense_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    inputs = power_of_two_heads([x.flatten(1, 2) for x in (q, k, v)], LEAST_HEAD_DIM)
    with many_shapes():
        out = natten.attention(*inputs, scale=scale)
    return out[..., : v.shape[-1]].unflatten(1, q.shape[1:3])
