"""`average_pool`, and attention to all of a few keys, on the kernels of box attention."""

from typing import Any

import torch
from torch import Tensor

from ...ops.box import Box
from ..custom_op import dense_heads
from ..eager import first_order
from .attention import tiled_attention, tiled_forward
from .attention_kernels import Branch
from .backend import CPU, why_not_float32
from .depthwise import image, pixel
from .launch import Kernel, Scratch, new
from .simd import LANES, inline, load_first, splat, store_first
from .tile_layout import box_tiling, dense_tiling

MOST_KEYS = 2**14  # more would not stay in cache from one tile to the next


def _why_not_attend(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> str | None:
    if reason := why_not_float32(q, k, v):
        return reason
    if (
        q.ndim != 5
        or k.shape != (len(q), *v.shape[1:3], *q.shape[3:])
        or v.shape[:4] != k.shape[:4]
    ):
        return "q, k and v don't match"
    return f"it takes at most {MOST_KEYS} keys" if k.shape[1] * k.shape[2] > MOST_KEYS else None


@inline
def _cell(index, length, grid):
    """The first position that a cell covers and the one after its last. Cells may overlap."""
    return index * length // grid, ((index + 1) * length + grid - 1) // grid


@Kernel
def _pool(task, arguments):
    """A task is one cell."""
    x, grid, cells = arguments[0]
    top, bottom = _cell(task // grid % grid, x.height, grid)
    left, right = _cell(task % grid, x.width, grid)
    size, share = x.channels, 1 / ((bottom - top) * (right - left))
    for i in range(top, bottom):
        start = pixel(x, task // grid // grid * x.height + i, 0)
        for c in range(0, size, LANES):
            total, target = splat(cells, 0), cells + (task * size + c)
            for j in range(left, right):
                total += load_first(start + (j * x.across + c), size - c)
            store_first(target, size - c, load_first(target, size - c) + total * share)


@Kernel
def _spread(row, arguments):
    """Adds each cell's gradient to a row of `dx`. The cells of a position mirror `_cell`."""
    dx, grid, dcells = arguments[0]
    start, size = pixel(dx, row, 0), dx.channels
    first, end = _cell(row % dx.height, grid, dx.height)
    for a in range(first, end):
        top, bottom = _cell(a, dx.height, grid)
        for b in range(grid):
            left, right = _cell(b, dx.width, grid)
            source = dcells + ((row // dx.height * grid + a) * grid + b) * size
            for c in range(0, size, LANES):
                grad = load_first(source + c, size - c) / ((bottom - top) * (right - left))
                for j in range(left, right):
                    target = start + (j * dx.across + c)
                    store_first(target, size - c, load_first(target, size - c) + grad)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, grid: int) -> Tensor:
        ctx.shape = x.shape
        cells = x.new_zeros(len(x), grid, grid, x.shape[3])
        _pool(len(x) * grid**2, image(x), grid, cells)
        return cells

    @staticmethod
    @first_order
    def backward(ctx: Any, dcells: Tensor) -> tuple[Tensor, None]:
        dx = new(dcells, *ctx.shape).zero_()
        _spread(dx.shape[0] * dx.shape[1], image(dx), dcells.shape[1], dcells.contiguous())
        return dx, None


def _why_not_pool(x: Tensor, grid: int) -> str | None:
    return why_not_float32(x) or (None if grid > 0 else "the grid has no cells")


def _why_not_tea(q: Tensor, k: Tensor, v: Tensor, bias: Any, box: Box, *rest: Any) -> str | None:
    if torch.is_grad_enabled():
        return "a backward pass needs the two attentions apart"
    _, grid, alpha = rest
    if reason := why_not_float32(q, k, v, bias, alpha) or _why_not_pool(k, grid):
        return reason
    fits = q.shape == k.shape == v.shape and alpha.shape == (2,)
    fits = fits and (bias is None or bias.shape == box.bias_shape(q.shape[3]))
    return None if fits else "q, k, v, the bias and alpha don't match"


@CPU.kernel("dense_attention", _why_not_attend)
def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    return tiled_attention(q, k, v, None, scale, dense_tiling(q.shape[1:3], k.shape[1:3]))


@CPU.kernel("pooled_attention", _why_not_attend)
def _blend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, local: Tensor | None, alpha: Tensor | None
) -> Tensor:
    if local is None or alpha is None:
        return _attend(q, k, v, scale)
    # The result is linear in the values, and they are far smaller.
    return torch.addcmul(_attend(q, k, alpha[1] * v, scale), alpha[0], local)


@CPU.kernel("average_pool", _why_not_pool)
def _average_pool(x: Tensor, grid: int) -> Tensor:
    return _Pool.apply(x.flatten(3), grid).unflatten(3, x.shape[3:])


@CPU.kernel("tea_attention", _why_not_tea)
def _tea(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    box: Box,
    scale: float,
    grid: int,
    alpha: Tensor,
) -> Tensor:
    keys, values = (_average_pool(x, grid).flatten(1, 2).transpose(1, 2) for x in (k, v))
    gain, pooled_gain = alpha.tolist()
    pooled = (keys * scale).contiguous(), (values * pooled_gain).contiguous()
    branch = Branch(grid**2, gain, *pooled, Scratch(grid**2 * LANES), Scratch(q.shape[4] * LANES))
    tiling = box_tiling(box, q.shape[1], q.shape[2], q.dtype, bias is not None)
    q, k, v = map(dense_heads, (q, k, v))
    return tiled_forward(q, k, v, bias, scale, tiling, branch)
