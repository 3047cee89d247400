import torch
from torch import Tensor, nn

from ..ops import channel_attention
from ..ops.depthwise import linear_depthwise
from ..ops.linear import linear_add
from ..ops.packing import unpack_qkv
from ..ops.padding import aligned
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
    """Attention between channels, after a depthwise convolution (Restormer's MDTA)."""

    def __init__(self, dim: int, *, num_heads: int | None = None) -> None:
        super().__init__(dim)
        self.num_heads = head_count(dim, num_heads)
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.proj = nn.Linear(dim, dim, bias=False)
        self.depthwise = nn.Conv2d(3 * dim, 3 * dim, 3, padding=1, groups=3 * dim, bias=False)
        self.temperature = nn.Parameter(torch.ones(self.num_heads))

    def forward(self, x: Tensor) -> Tensor:
        return self._mix(x, None)

    def fused_residual(self, x: Tensor, norm: nn.Module) -> Tensor | None:
        return self._mix(x, norm) if type(self).forward is ChannelAttention.forward else None

    def _mix(self, x: Tensor, norm: nn.Module | None) -> Tensor:
        heads = aligned(self.dim // self.num_heads, x)
        qkv, x = linear_depthwise(x, norm, self.qkv, self.depthwise, self.dim, heads)
        q, k, v = unpack_qkv(qkv.unflatten(3, (3, self.num_heads, heads.padded)))
        out = channel_attention(q, k, v, self.temperature, heads.size).flatten(3)
        return linear_add(out, heads, False, self.proj, None if norm is None else x)

    def macs(self, height: int, width: int) -> int:
        attention = 2 * self.dim // self.num_heads
        return height * width * self.dim * (4 * self.dim + 3 * 9 + attention)
