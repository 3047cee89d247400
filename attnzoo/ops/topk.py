"""Sliding attention in which each query keeps only its best keys."""

from typing import Any

import torch
from torch import Tensor

from ..dispatch import operator
from .attention import masked_logits, scaled
from .box import Box, Size
from .inputs import check_weight, checked_qkv
from .precision import no_autocast

NEAR_TIE = 3e-5  # of the largest logit: a gap that float32's rounding is far from closing


def topk_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: Size,
    keys: int,
    bias: Tensor | None = None,
    *,
    scale: float | Tensor | None = None,
) -> Tensor:
    """`sliding_attention` over only the keys with the largest logits, the bias included.

    Keys that tie with the last one kept are kept too. So no direction is favoured, and a flat
    region is averaged over the whole window. The choice of keys has no gradient.

    Args:
        q, k: Each (B, H, W, heads, head_dim).
        v: The same, with any width.
        window_size: The window from which keys are chosen: an odd number w, or (rows, columns).
        keys: How many a query keeps. It keeps all of a window that has no more than that.
        bias: (heads, 2w-1, 2w-1), added to the logits, and indexed by query minus key.
        scale: As for `sliding_attention`.
    """
    check_topk(window_size, keys)
    box = Box.around(window_size)
    q, k, v = checked_qkv(q, k, v)
    if k.shape != q.shape:
        raise ValueError(f"q and k must have one shape, not {tuple(q.shape)} and {tuple(k.shape)}")
    if bias is not None:
        check_weight("bias", bias, box.bias_shape(q.shape[3]), q)
    q, number = scaled(q, scale)
    keys = min(keys, box.rows.window * box.columns.window)
    with no_autocast(q):
        return pruned_attention(q, k, v, bias, box, keys, number)


def check_topk(window_size: Size, keys: int) -> None:
    """Raises for arguments that `topk_attention` would refuse."""
    Box.around(window_size).check()
    if not isinstance(keys, int) or isinstance(keys, bool) or keys < 1:
        raise ValueError(f"keys must be a whole number above 0, not {keys!r}")


def topk_keys(window_size: Size, keys: int, height: int, width: int) -> tuple[int, int]:
    """How many keys a query is compared with, and how many it keeps, as MACs count them."""
    compared = Box.around(window_size).keys_per_query(height, width)
    return compared, min(keys, compared)


def _count(
    q: Tensor, k: Tensor, v: Tensor, bias: Any, box: Box, keys: int, *_: Any
) -> tuple[Tensor, int]:
    compared, kept = topk_keys((box.rows.window, box.columns.window), keys, *q.shape[1:3])
    return v.clone(), q.numel() * compared + v.numel() * kept


def _clear_choices(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, keys: int, scale: float
) -> Tensor:
    """The pixels at which every head's last key kept is well ahead of its first one dropped."""
    if keys >= q.shape[1] * q.shape[2]:
        return q.new_ones(q.shape[:3], dtype=torch.bool)
    clear = []
    for image in zip(q.double().split(1), k.double().split(1), strict=True):
        best = masked_logits(*image, bias, box, scale).topk(keys + 1).values
        margin = NEAR_TIE * best[..., 0].abs().clamp(min=1)
        clear.append(~(best[..., -2] - best[..., -1] < margin).any(1))
    return torch.cat(clear)


@operator("attention", maps="q k v", count=_count, smooth=_clear_choices)
def pruned_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, keys: int, scale: float
) -> Tensor:
    """Every query against every key, then masks: quadratic in the pixels, and easy to check."""
    weights = best_only(masked_logits(q, k, bias, box, scale), keys).softmax(-1)
    return torch.einsum("bhijn,bnhd->bijhd", weights, v.flatten(1, 2).to(weights.dtype)).to(q.dtype)


def best_only(logits: Tensor, keys: int) -> Tensor:
    """-inf in place of each logit below the largest `keys` along the last axis."""
    if keys >= logits.shape[-1]:
        return logits
    cutoff = logits.detach().topk(keys, sorted=False).values.amin(-1, keepdim=True)
    return logits.masked_fill(logits < cutoff, -torch.inf)
