"""The one norm that torch lacks."""

import torch
from torch import Tensor, nn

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
