"""Attention with a feature map in place of the softmax."""

from typing import Any

from torch import Tensor

from ..dispatch import operator
from .inputs import checked_qkv
from .precision import no_autocast, wide_dtype

EPSILON = 1e-20  # the least sum of weights by which a query is divided


def linear_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Every query attends to every key, in linear time (Katharopoulos et al. 2020).

    A key's weight is φ(q)·φ(k) over the sum of those, where φ = elu + 1 is positive. For H·W pixels
    in both maps, that takes H·W·heads·head_dim·(2·value_dim + 1) MACs.

    Args:
        q: (B, H, W, heads, head_dim).
        k: The same, but its map may have another size.
        v: On the map of k, with any width.
    """
    q, k, v = checked_qkv(q, k, v)
    with no_autocast(q):
        return feature_attention(q, k, v)


def _count(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, int]:
    width = v.shape[4]
    return q.new_zeros(*q.shape[:4], width), k.numel() * width + q.numel() * (width + 1)


def _sizes(size: tuple[int, int], *_: Any) -> dict[str, tuple[int, int]]:
    return dict.fromkeys("kv", (size[0] + 1, size[1] + 2))


@operator("fused attention", maps="q k v", count=_count, sizes=_sizes)
def feature_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Sums each row first: one running sum over a large map is serial, and loses digits."""
    queries, keys, values = (x.transpose(2, 3).contiguous().to(wide_dtype(q)) for x in (q, k, v))
    queries, keys = _features(queries), _features(keys)
    summary = (keys.mT @ values).sum(1, keepdim=True)
    total = queries @ keys.sum(3).sum(1, keepdim=True)[..., None]
    return (queries @ summary / total.clamp(min=EPSILON)).transpose(2, 3).to(q.dtype)


def _features(x: Tensor) -> Tensor:
    """elu(x) + 1, without the cancellation that makes it zero below -17."""
    positive = x.relu()
    return (x - positive).exp() + positive
