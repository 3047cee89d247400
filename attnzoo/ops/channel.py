"""Restormer's attention between channels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch import operator
from .precision import no_autocast, wide_dtype

EPSILON = 1e-12  # the least length by which a channel is divided


@operator("fused attention", maps="q k v")
def channel_attention(
    q: Tensor, k: Tensor, v: Tensor, temperature: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Mixes each head's channels by their cosine similarity over the map.

    Args:
        q, k, v: Each (B, H, W, heads, head_dim).
        temperature: (heads,), what multiplies the cosines.
        bias: Added to the logits, which are (heads, head_dim, head_dim).
    """
    with no_autocast(q):
        flat = (x.flatten(1, 2).to(wide_dtype(q)) for x in (q, k))
        cosines = torch.einsum("bnhi,bnhj->bhij", *(F.normalize(x, 2, 1, EPSILON) for x in flat))
    weights = channel_weights(cosines, temperature, bias)
    return torch.einsum("bhij,byxhj->byxhi", weights.to(v.dtype), v)


def channel_weights(cosines: Tensor, temperature: Tensor, bias: Tensor | None) -> Tensor:
    logits = cosines * temperature[:, None, None]
    return (logits if bias is None else logits + bias).softmax(-1)
