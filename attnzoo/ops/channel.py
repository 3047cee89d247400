"""Restormer's attention between channels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .dispatch import operator
from .precision import no_autocast, wide_dtype

EPSILON = 1e-12  # the least length by which a channel is divided


@operator("fusion")
def channel_attention(q: Tensor, k: Tensor, v: Tensor, temperature: Tensor, size: int) -> Tensor:
    """Mixes each head's channels by their cosine similarity over the map, times `temperature`.

    A head's channels from `size` on are padding.
    """
    with no_autocast(q):
        flat = (x.flatten(1, 2).to(wide_dtype(q)) for x in (q, k))
        cosines = torch.einsum("bnhi,bnhj->bhij", *(F.normalize(x, 2, 1, EPSILON) for x in flat))
    weights = channel_weights(cosines, temperature, size)
    return torch.einsum("bhij,byxhj->byxhi", weights.to(v.dtype), v)


def channel_weights(cosines: Tensor, temperature: Tensor, size: int) -> Tensor:
    weights = (cosines[:, :, :size, :size] * temperature[:, None, None]).softmax(-1)
    padding = cosines.shape[-1] - size
    return F.pad(weights, (0, padding, 0, padding)) if padding else weights
