"""TEAFormer's downsampled attention: pool the keys and values, then attend to all of them."""

import torch.nn.functional as F
from torch import Tensor

from .attention import full_attention
from .dispatch import operator


@operator()
def average_pool(x: Tensor, grid: int) -> Tensor:
    """(B, H, W, heads, head_dim) -> (B, grid, grid, heads, head_dim), by adaptive averaging."""
    pooled = F.adaptive_avg_pool2d(x.flatten(3).permute(0, 3, 1, 2), grid)
    return pooled.permute(0, 2, 3, 1).unflatten(3, x.shape[3:])


@operator()
def pooled_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    local: Tensor | None,
    alpha: Tensor | None,
) -> Tensor:
    """Attention to a few keys. Given `local`, returns alpha[0]·local + alpha[1]·attention."""
    out = full_attention(q, keys, values, scale=scale)
    if local is None or alpha is None:
        return out
    return alpha[0] * local + alpha[1] * out
