"""Attention with a feature map in place of the softmax."""

import torch.nn.functional as F
from torch import Tensor

from .inputs import checked_qkv
from .precision import no_autocast, wide_dtype

EPSILON = 1e-12  # the least sum of weights by which a query is divided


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
        queries, keys, values = (
            x.flatten(1, 2).transpose(1, 2).to(wide_dtype(q)) for x in (q, k, v)
        )
        queries, keys = F.elu(queries) + 1, F.elu(keys) + 1
        total = queries @ keys.sum(2)[..., None]
        out = queries @ (keys.mT @ values) / total.clamp(min=EPSILON)
    return out.transpose(1, 2).unflatten(1, q.shape[1:3]).to(q.dtype)
