"""Torch's own operators only, with symbolic sizes and linear memory: for any device, and export."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch import register_backend, transformed
from ..fusion.padding import Padding
from ..ops.attention import dense_attention
from ..ops.box import Box
from ..ops.precision import no_autocast, wide_dtype
from . import portable_sparse as portable_sparse  # registers the rest of its kernels
from .halo_tiles import HaloTiles

PORTABLE = register_backend("portable")


@PORTABLE.kernel("box_attention")
def _box_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, scale: float, need_lse: bool
) -> tuple[Tensor, Tensor | None]:
    tiling, wide = HaloTiles(box, q.shape[1], q.shape[2], q.device), wide_dtype(q)
    logits = (tiling.queries(q.to(wide)) * scale) @ tiling.keys(k.to(wide)).transpose(-1, -2)
    if bias is not None:
        logits = logits + tiling.bias(bias.to(wide))
    logits = logits.masked_fill(~tiling.seen(), -torch.inf)
    out = tiling.scatter(logits.softmax(-1) @ tiling.keys(v.to(wide))).to(q.dtype)
    return out, tiling.scatter(logits.logsumexp(-1, keepdim=True))[..., 0] if need_lse else None


class _TwiceDifferentiable(torch.autograd.Function):
    """Passes on SDPA's result. SDPA has no second derivatives, so those are the definition's."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, scale: float, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.scale = scale
        return out.detach()

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return dout, None, None, None, None
        # As views, so that one tensor given as both q and k gets each gradient once.
        inputs = [x.view_as(x).requires_grad_() for x in ctx.saved_tensors]
        out = dense_attention.__wrapped__(*inputs, ctx.scale)  # type: ignore[attr-defined]
        return None, None, *torch.autograd.grad(out, inputs, dout, create_graph=True)


def _why_not_dense(*_: Any) -> str | None:
    return "SDPA lacks some of torch.func's derivatives" if transformed() else None


@PORTABLE.kernel("dense_attention", _why_not_dense)
def _dense_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    size, widest = v.shape[-1], max(q.shape[-1], v.shape[-1])
    heads_first = [x.flatten(1, 2).transpose(1, 2) for x in (q, k, v)]
    # SDPA's linear-memory kernels need dense heads of one width, on a GPU a multiple of 8.
    widest += -widest % 8 if q.is_cuda else 0
    heads_first = [Padding(x.shape[-1], widest).pad(x) for x in heads_first]
    queries, keys, values = (x if x.stride(-1) == 1 else x.contiguous() for x in heads_first)
    out = F.scaled_dot_product_attention(queries, keys, values, scale=scale)
    out = out[..., :size].transpose(1, 2).unflatten(1, q.shape[1:3])
    if out.requires_grad and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        return _TwiceDifferentiable.apply(out, scale, q, k, v)
    return out


def _cell_weights(length: int, grid: int, like: Tensor) -> Tensor:
    """(grid, length): the share of each position in each cell's mean."""
    cell = torch.arange(grid, device=like.device)[:, None]
    position = torch.arange(length, device=like.device)
    inside = ((position + 1) * grid > cell * length) & (position * grid < (cell + 1) * length)
    weights = inside.to(like.dtype)
    return weights / weights.sum(1, keepdim=True)


@PORTABLE.kernel("average_pool")
def _average_pool(x: Tensor, grid: int) -> Tensor:
    """As two products, because `adaptive_avg_pool2d` exports with its kernel size frozen."""
    wide = x.to(wide_dtype(x)).flatten(3)
    with no_autocast(x):
        columns = _cell_weights(x.shape[2], grid, wide) @ wide
        cells = _cell_weights(x.shape[1], grid, wide) @ columns.flatten(2)
    return cells.unflatten(2, (grid, *x.shape[3:])).to(x.dtype)
