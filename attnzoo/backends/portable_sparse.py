"""The portable backend's indexed and top-k attention."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..dispatch import BACKENDS, transformed
from ..ops.box import Box
from ..ops.indexed import slot_weights
from ..ops.precision import wide_dtype
from ..ops.topk import best_only
from .eager import needs_gradient
from .halo_tiles import HaloTiles

SLOTS_AT_ONCE = 4


@BACKENDS["portable"].kernel("listed_attention")
def _listed_attention(
    q: Tensor, k: Tensor, v: Tensor, index: Tensor, bias: Tensor | None, scale: float
) -> Tensor:
    """Gathers a few slots at a time, and again in the backward pass."""
    wide, heads, pixels = wide_dtype(q), q.shape[3], k.shape[1] * k.shape[2]
    # Each head of each pixel is a row, and an empty slot reads the zeros after its image.
    keys, values = (
        F.pad(x.flatten(1, 2).to(wide), (0, 0, 0, 0, 0, 1)).flatten(0, 2) for x in (k, v)
    )
    filled = (index >= 0) & (index < pixels)
    image = torch.arange(q.shape[0], device=q.device)[:, None, None, None, None] * (pixels + 1)
    rows = (image + torch.where(filled, index, pixels)) * heads
    parts = (rows + torch.arange(heads, device=q.device)[:, None]).split(SLOTS_AT_ONCE, -1)
    queries = q.to(wide) * scale
    logits = torch.cat([_recomputed(_compare, queries, keys, part) for part in parts], -1)
    weights = slot_weights(logits, bias, filled).split(SLOTS_AT_ONCE, -1)
    out = _recomputed(_mix, weights[0], values, parts[0])
    for some, part in zip(weights[1:], parts[1:], strict=True):
        out = out + _recomputed(_mix, some, values, part)
    return out.to(q.dtype)


def _gathered(table: Tensor, rows: Tensor) -> Tensor:
    return table.index_select(0, rows.flatten()).view(*rows.shape, table.shape[1])


def _compare(queries: Tensor, keys: Tensor, rows: Tensor) -> Tensor:
    return (queries[..., None, :] * _gathered(keys, rows)).sum(-1)


def _mix(weights: Tensor, values: Tensor, rows: Tensor) -> Tensor:
    return (weights[..., None] * _gathered(values, rows)).sum(-2)


def _recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    if transformed() or not needs_gradient(*inputs):  # torch.func refuses checkpoints
        return function(*inputs)
    return checkpoint(function, *inputs, use_reentrant=False)


@BACKENDS["portable"].kernel("pruned_attention")
def _pruned_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, keys: int, scale: float
) -> Tensor:
    tiling, wide = HaloTiles(box, q.shape[1], q.shape[2], q.device), wide_dtype(q)
    logits = (tiling.queries(q.to(wide)) * scale) @ tiling.keys(k.to(wide)).mT
    if bias is not None:
        logits = logits + tiling.bias(bias.to(wide))
    logits = best_only(logits.masked_fill(~tiling.seen(), -torch.inf), keys)
    return tiling.scatter(logits.softmax(-1) @ tiling.keys(v.to(wide))).to(q.dtype)
