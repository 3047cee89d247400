import torch
from torch import Tensor, nn

from ..dispatch.fusable import fusable
from ..ops import channel_attention
from ..registry import register
from .base import Attention, head_count


@register(
    "channel",
    aliases=("mdta",),
    paper="Zamir et al. 2022 (Restormer)",
    complexity="O(N)",
    symmetries={"translation"},
)
class ChannelAttention(Attention):
    """Attention between channels, after a depthwise convolution (Restormer's MDTA).

    Args:
        dim, num_heads: As for `QKVAttention`.
    """

    def __init__(self, dim: int, *, num_heads: int | None = None) -> None:
        super().__init__(dim)
        self.num_heads = head_count(dim, num_heads)
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.proj = nn.Linear(dim, dim, bias=False)
        self.depthwise = nn.Conv2d(3 * dim, 3 * dim, 3, padding=1, groups=3 * dim, bias=False)
        self.temperature = nn.Parameter(torch.ones(self.num_heads))

    @fusable
    def forward(self, x: Tensor) -> Tensor:
        qkv = self.depthwise(self.qkv(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        q, k, v = qkv.unflatten(3, (3, self.num_heads, self.dim // self.num_heads)).unbind(3)
        return self.proj(channel_attention(q, k, v, self.temperature).flatten(3))

    def _macs(self, height: int, width: int) -> int:
        attention = 2 * self.dim // self.num_heads
        return height * width * self.dim * (4 * self.dim + 3 * 9 + attention)
