"""Attention in which each query lists its own keys."""

from typing import Any

import torch
from torch import Tensor

from ..dispatch import operator
from .attention import scaled
from .inputs import check_tensor, checked_qkv
from .precision import no_autocast, wide_dtype


def indexed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float | Tensor | None = None,
) -> Tensor:
    """Each query attends to the keys that it lists, with no gathered copy of them in memory.

    Args:
        q: (B, H, W, heads, head_dim).
        k: The same, but its map may have another size.
        v: On the map of k, with any width.
        index: (B, H, W, heads or 1, K), int32 or int64: each key's row · width + column in the map
            of k. A number outside that map, such as -1, leaves its slot empty, and a query with no
            key gives zeros. A key that is listed twice counts twice.
        bias: Added to the logits. It broadcasts to (B, H, W, heads, K).
        scale: As for `sliding_attention`.
    """
    q, k, v = checked_qkv(q, k, v)
    if not (k.shape[1] and k.shape[2]):
        raise ValueError(f"the map of k and v has no pixels: k is {tuple(k.shape)}")
    check_tensor("index", index)
    if index.dtype not in (torch.int32, torch.int64) or index.device != q.device:
        raise ValueError(
            f"index must be int32 or int64 on {q.device}, not {index.dtype} on {index.device}"
        )
    fits = index.ndim == 5 and index.shape[:3] == q.shape[:3]
    if not (fits and index.shape[3] in (1, q.shape[3]) and index.shape[4]):
        raise ValueError(
            f"index must be (B, H, W, heads or 1, K) with K above 0, for q of {tuple(q.shape)}, "
            f"not {tuple(index.shape)}"
        )
    if bias is not None:
        bias = _for_each_slot(bias, (*q.shape[:4], index.shape[4]), q.device)
    q, number = scaled(q, scale)
    with no_autocast(q):
        return listed_attention(q, k, v, index, bias, number)


def _for_each_slot(bias: Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    check_tensor("bias", bias)
    sides = zip(reversed(bias.shape), reversed(shape), strict=False)
    if bias.ndim > len(shape) or not all(own == 1 or own == full for own, full in sides):
        raise ValueError(f"bias must broadcast to {shape}, not be {tuple(bias.shape)}")
    if not bias.is_floating_point() or bias.device != device:
        raise ValueError(f"bias must be floats on {device}, not {bias.dtype} on {bias.device}")
    return bias.expand(shape)


def _count(q: Tensor, k: Tensor, v: Tensor, index: Tensor, *_: Any) -> tuple[Tensor, int]:
    out = q.new_zeros(*q.shape[:4], v.shape[4])
    return out, (q.numel() + out.numel()) * index.shape[4]


def _sizes(size: tuple[int, int], *_: Any) -> dict[str, tuple[int, int]]:
    """So that a check's index also has empty slots."""
    return dict.fromkeys("kv", (size[0] - 1, size[1] - 1))


@operator("attention", maps="q k v index bias", count=_count, sizes=_sizes)
def listed_attention(
    q: Tensor, k: Tensor, v: Tensor, index: Tensor, bias: Tensor | None, scale: float
) -> Tensor:
    """Gathers every query's keys: K times the memory, and easy to check."""
    wide, filled = wide_dtype(q), (index >= 0) & (index < k.shape[1] * k.shape[2])
    image = torch.arange(q.shape[0], device=q.device)[:, None, None, None, None]
    at = image, torch.where(filled, index, 0), torch.arange(q.shape[3], device=q.device)[:, None]
    keys, values = (torch.where(filled[..., None], x.flatten(1, 2).to(wide)[at], 0) for x in (k, v))
    logits = torch.einsum("byxhd,byxhkd->byxhk", q.to(wide), keys) * scale
    weights = slot_weights(logits, bias, filled)
    return torch.einsum("byxhk,byxhkd->byxhd", weights, values).to(q.dtype)


def slot_weights(logits: Tensor, bias: Tensor | None, filled: Tensor) -> Tensor:
    """The softmax over the slots that are filled, or zeros where every logit is -inf."""
    logits = logits if bias is None else logits + bias.to(logits.dtype)
    logits = logits.masked_fill(~filled, -torch.inf)
    no_key = logits.amax(-1, keepdim=True) == -torch.inf
    return logits.masked_fill(no_key, 0).softmax(-1).masked_fill(no_key, 0)
