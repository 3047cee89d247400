from typing import Unpack

import torch
from torch import Tensor

from ..ops import full_attention
from ..ops.precision import wide_dtype
from ..registry import SYMMETRIES, register
from ..suggest import unknown
from .heads import QKVOptions
from .qkv import QKVAttention

POSITIONS = ("sinusoid", "none")


@register("global", aliases=("sa",), paper="Vaswani et al. 2017", complexity="O(N²)")
class GlobalAttention(QKVAttention):
    """Every query attends to every key, after a position encoding is added.

    Args:
        dim, num_heads, **options: As for `QKVAttention`.
        position: "sinusoid" or "none".
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        position: str | None = "sinusoid",
        **options: Unpack[QKVOptions],
    ) -> None:
        super().__init__(dim, num_heads=num_heads, **options)
        self.position = position or "none"
        if self.position not in POSITIONS:
            raise unknown("position", self.position, POSITIONS)

    @property
    def _symmetries(self) -> frozenset[str]:
        return frozenset(SYMMETRIES if self.position == "none" else ())

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x if self.position == "none" else x + _sinusoids(x))

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return full_attention(q, k, v, scale=self.scale)

    def _macs(self, height: int, width: int) -> int:
        return self.macs_with(height, width, height * width)


def _sinusoids(x: Tensor) -> Tensor:
    """(H, W, C): each four channels hold sin y, cos y, sin x and cos x at one frequency."""
    y, column, channel = (torch.arange(n, device=x.device).to(wide_dtype(x)) for n in x.shape[1:])
    frequency = 10_000 ** (-4 * (channel // 4) / x.shape[3])
    phase = channel % 2 * (torch.pi / 2)
    by_row, by_column = ((p[:, None] * frequency + phase).sin().to(x.dtype) for p in (y, column))
    return torch.where(channel % 4 < 2, by_row[:, None], by_column)
