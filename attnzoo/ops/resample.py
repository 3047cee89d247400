"""TEAFormer's adaptive indexing: each pixel is read from an offset that the map predicts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .precision import no_autocast, wide_dtype


def predict_offsets(x: Tensor, weight: Tensor, radius: int) -> Tensor:
    """(dy, dx) in pixels for each pixel of `x`, as (B, H, W, 2), within ±`radius`."""
    dim, wide = weight.shape[0], wide_dtype(x)
    features = x.flatten(3).permute(0, 3, 1, 2).to(wide)
    with no_autocast(x):
        mixed = F.conv2d(features, weight.to(wide), padding=weight.shape[-1] // 2, groups=dim)
    halves = mixed.permute(0, 2, 3, 1).split([dim // 2, dim - dim // 2], -1)
    raw = torch.stack([half.sum(-1) / max(half.shape[-1], 1) ** 0.5 for half in halves], -1)
    return radius * torch.tanh(raw / radius)


def resample(x: Tensor, weight: Tensor, radius: int) -> Tensor:
    """Samples `x` bilinearly at its predicted offsets, clamped at the border.

    Args:
        x: (B, H, W, heads, head_dim).
        weight: The depthwise kernel that predicts them, (heads · head_dim, 1, k, k).
        radius: The largest offset, in pixels.
    """
    batch, height, width = x.shape[:3]
    offsets = predict_offsets(x, weight, radius)
    # Whole and fractional parts stay apart: their sum would lose the fraction on a large map.
    whole = offsets.detach().floor()
    down, right = (offsets - whole)[..., None, None].unbind(3)
    image = torch.arange(batch, device=x.device)[:, None, None]
    top = torch.arange(height, device=x.device)[:, None] + whole[..., 0].long()
    left = torch.arange(width, device=x.device) + whole[..., 1].long()

    def row(y: Tensor) -> Tensor:
        y = y.clamp(0, height - 1)
        a, b = (x[image, y, (left + i).clamp(0, width - 1)].to(right.dtype) for i in (0, 1))
        return a + (b - a) * right

    upper, lower = row(top), row(top + 1)
    return (upper + (lower - upper) * down).to(x.dtype)


def smooth_pixels(x: Tensor, weight: Tensor, radius: int) -> Tensor:
    """Where no offset is near a whole number, at which the gradient of `resample` jumps."""
    offsets = predict_offsets(x, weight, radius)
    return ((offsets - offsets.round()).abs() > 0.03).all(3)
