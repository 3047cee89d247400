"""Restormer's attention between channels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .dispatch import operator
from .precision import no_autocast, wide_dtype


@operator()
def channel_attention(q: Tensor, k: Tensor, v: Tensor, temperature: Tensor) -> Tensor:
    """Mixes each head's channels by their cosine similarity over the map, times `temperature`."""
    wide = wide_dtype(q)
    with no_autocast(q):
        queries, keys = (F.normalize(x.flatten(1, 2).to(wide), dim=1) for x in (q, k))
        logits = torch.einsum("bnhi,bnhj->bhij", queries, keys) * temperature[:, None, None]
    return torch.einsum("bhij,byxhj->byxhi", logits.softmax(-1).to(v.dtype), v)
