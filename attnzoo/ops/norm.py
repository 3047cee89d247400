"""Norms that torch lacks, or takes several passes for."""

import torch
from torch import Tensor, nn

from ..dispatch import operator
from .channel import EPSILON
from .inputs import check_tensor
from .precision import wide_dtype


class BiasFreeNorm(nn.Module):
    """The norm of Restormer's denoisers: divides by the standard deviation, keeping the mean."""

    eps = 1e-5

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))

    def forward(self, x: Tensor) -> Tensor:
        return bias_free_norm(x, self.weight, self.eps)


def bias_free_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.to(wide_dtype(x))
    variance = (wide - wide.mean(-1, keepdim=True)).square().mean(-1, keepdim=True)
    return (wide * (variance + eps).rsqrt() * weight).to(x.dtype)


def normalize_heads(x: Tensor, gain: Tensor | None = None) -> Tensor:
    """Gives each head unit length, so that q·k is a cosine. A head of zeros stays zero.

    Args:
        x: (B, H, W, heads, head_dim).
        gain: (heads,), the length that each head gets instead: on q, a learned temperature.
    """
    if x.ndim != 5:
        raise ValueError(f"x must be (B, H, W, heads, head_dim), not {tuple(x.shape)}")
    if not x.is_floating_point():
        raise ValueError(f"x must be floats, not {x.dtype}")
    if gain is not None:
        check_tensor("gain", gain)
        if gain.shape != x.shape[3:4]:
            raise ValueError(f"gain must be ({x.shape[3]},), one a head, not {tuple(gain.shape)}")
    return unit_heads(x, gain)


@operator(maps="x")
def unit_heads(x: Tensor, gain: Tensor | None) -> Tensor:
    wide = x.to(wide_dtype(x))
    inverse = wide.square().sum(-1, keepdim=True).clamp(min=EPSILON**2).rsqrt()
    return (wide * (inverse if gain is None else inverse * gain[:, None])).to(x.dtype)
