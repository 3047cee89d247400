"""Sliding attention in which each query keeps only its best keys."""

from typing import Any

import torch
from torch import Tensor

from ..dispatch import operator
from .inputs import checked_qkv
from .precision import no_autocast, wide_dtype


def topk_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: int,
    keys: int,
    bias: Tensor | None = None,
    *,
    scale: float | None = None,
) -> Tensor:
    """`sliding_attention` over only the keys with the largest logits, the bias included.

    Keys that tie with the last one kept are kept too. So no direction is favoured, and a flat
    region is averaged over the whole window. The choice of keys has no gradient.

    Args:
        q, k: Each (B, H, W, heads, head_dim).
        v: The same, with any width.
        window_size: The side of the window from which keys are chosen, an odd number w.
        keys: How many a query keeps. It keeps all of a window that has no more than that.
        bias: (heads, 2w-1, 2w-1), added to the logits, and indexed by query minus key.
        scale: What multiplies q·k; by default head_dim^-½.
    """
    check_topk(window_size, keys)
    q, k, v = checked_qkv(q, k, v)
    if k.shape != q.shape:
        raise ValueError(f"q and k must have one shape, not {tuple(q.shape)} and {tuple(k.shape)}")
    table = q.shape[3], 2 * window_size - 1, 2 * window_size - 1
    if bias is not None and (bias.shape != table or bias.device != q.device):
        raise ValueError(
            f"bias must be {table} on {q.device}, not {tuple(bias.shape)} on {bias.device}"
        )
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    with no_autocast(q):
        return pruned_attention(q, k, v, bias, window_size, keys, scale)


def check_topk(window_size: int, keys: int) -> None:
    """Raises for arguments that `topk_attention` would refuse."""
    if not isinstance(window_size, int) or window_size < 1 or window_size % 2 == 0:
        raise ValueError(f"the window needs a centre, so an odd size, not {window_size!r}")
    if not isinstance(keys, int) or keys < 1:
        raise ValueError(f"keys must be a whole number above 0, not {keys!r}")


def topk_keys(window_size: int, keys: int, height: int, width: int) -> tuple[int, int]:
    """How many keys a query is compared with, and how many it keeps, as MACs count them."""
    compared = min(window_size, height) * min(window_size, width)
    return compared, min(keys, compared)


def _count(
    q: Tensor, k: Tensor, v: Tensor, bias: Any, window: int, keys: int, *_: Any
) -> tuple[Tensor, int]:
    compared, kept = topk_keys(window, keys, q.shape[1], q.shape[2])
    return v.clone(), q.numel() * compared + v.numel() * kept


@operator("attention", maps="q k v", count=_count)
def pruned_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, window: int, keys: int, scale: float
) -> Tensor:
    """Every query against every key, then masks: quadratic in the pixels, and easy to check."""
    wide = wide_dtype(q)
    (rows, row_index), (columns, column_index) = (_pairs(window, n, q) for n in q.shape[1:3])
    logits = torch.einsum("bijhd,bklhd->bhijkl", q.to(wide), k.to(wide)) * scale
    if bias is not None:
        logits = logits + bias.to(wide)[:, row_index[:, None, :, None], column_index[:, None]]
    logits = logits.masked_fill(~(rows[:, None, :, None] & columns[:, None]), -torch.inf)
    weights = best_only(logits.flatten(-2), keys).softmax(-1).view_as(logits)
    return torch.einsum("bhijkl,bklhd->bijhd", weights, v.to(wide)).to(q.dtype)


def best_only(logits: Tensor, keys: int) -> Tensor:
    """-inf in place of each logit below the largest `keys` along the last axis."""
    if keys >= logits.shape[-1]:
        return logits
    cutoff = logits.detach().topk(keys, sorted=False).values.amin(-1, keepdim=True)
    return logits.masked_fill(logits < cutoff, -torch.inf)


def _pairs(window: int, length: int, like: Tensor) -> tuple[Tensor, Tensor]:
    key = torch.arange(length, device=like.device)
    first = (key[:, None] - window // 2).clamp(max=length - window).clamp(min=0)
    place = (key[:, None] - key + window - 1).clamp(0, 2 * window - 2)
    return (key >= first) & (key < first + window), place
