from typing import Unpack

import torch
from torch import Tensor, nn

from ..dispatch.fusable import fusable
from ..ops import resample
from ..registry import register
from .base import odd
from .heads import QKVOptions
from .sliding import TEAFORMER, SlidingAttention


class Offsets(nn.Module):
    """Resamples keys and values, each at its own learned offsets, which start at zero."""

    def __init__(self, dim: int, kernel_size: int, window_size: int) -> None:
        super().__init__()
        odd("offset_kernel", kernel_size)
        self.radius = max(window_size // 2, 1)
        self.key = nn.Parameter(torch.zeros(dim, 1, kernel_size, kernel_size))
        self.value = nn.Parameter(torch.zeros(dim, 1, kernel_size, kernel_size))

    @fusable
    def forward(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return resample(k, self.key, self.radius), resample(v, self.value, self.radius)

    def macs(self, height: int, width: int) -> int:
        return height * width * (self.key.numel() + self.value.numel())


@register(
    "adaptive",
    aliases=("askvsa",),
    paper=TEAFORMER,
    complexity="O(N·w²)",
    symmetries={"translation"},
)
class AdaptiveAttention(SlidingAttention):
    """Sliding attention over keys and values moved by learned offsets (TEAFormer, eq. 5).

    Args:
        dim, num_heads, window_size, dilation, rel_pos_bias, **options: As for `SlidingAttention`.
        offset_kernel: The side of the depthwise convolution that predicts the offsets.
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        window_size: int = 15,
        dilation: int = 1,
        rel_pos_bias: bool | str = True,
        offset_kernel: int = 3,
        **options: Unpack[QKVOptions],
    ) -> None:
        super().__init__(
            dim,
            num_heads=num_heads,
            window_size=window_size,
            dilation=dilation,
            rel_pos_bias=rel_pos_bias,
            **options,
        )
        self.offset_kernel = offset_kernel
        self.offsets = Offsets(dim, offset_kernel, window_size)

    @property
    def _symmetries(self) -> frozenset[str]:
        return frozenset({"translation"})

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return super().attend(q, *self.offsets(k, v))

    def _macs(self, height: int, width: int) -> int:
        return super()._macs(height, width) + self.offsets.macs(height, width)
