"""TEAFormer's downsampled attention: pool the keys and values, then attend to all of them."""

import torch.nn.functional as F
from torch import Tensor

from ..dispatch import operator
from .attention import box_attention, full_attention
from .box import Box
from .precision import no_autocast


@operator(maps="x")
def average_pool(x: Tensor, grid: int) -> Tensor:
    """Adaptive average pooling, which also exports for any size.

    Args:
        x: (B, H, W, heads, head_dim).
        grid: The side of the result's map.
    """
    pooled = F.adaptive_avg_pool2d(x.flatten(3).permute(0, 3, 1, 2), grid)
    return pooled.permute(0, 2, 3, 1).unflatten(3, x.shape[3:])


@operator("fused attention", maps="q keys values local")
def pooled_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    local: Tensor | None = None,
    alpha: Tensor | None = None,
) -> Tensor:
    """Attention to a few keys, alone or blended with another result.

    Args:
        q, keys, values, scale: As for `full_attention`.
        local: Another result, of q's shape.
        alpha: Two weights, for alpha[0]·local + alpha[1]·attention.
    """
    out = full_attention(q, keys, values, scale=scale)
    if local is None or alpha is None:
        return out
    return alpha[0] * local + alpha[1] * out


@operator("fused attention", maps="q k v")
def downsampled_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, grid: int) -> Tensor:
    """Attention to the means of k and v over a `grid` × `grid` of cells."""
    return pooled_attention(q, average_pool(k, grid), average_pool(v, grid), scale)


@operator("fused attention", maps="q k v")
def tea_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    box: Box,
    scale: float,
    grid: int,
    alpha: Tensor,
) -> Tensor:
    """alpha[0] · sliding attention + alpha[1] · downsampled attention."""
    with no_autocast(q):
        local, _ = box_attention(q, k, v, bias, box, scale, False)
    return pooled_attention(q, average_pool(k, grid), average_pool(v, grid), scale, local, alpha)
