import torch
from torch import Tensor, nn

from ..dispatch.fusable import fusable
from ..ops import channel_attention
from ..registry import register
from .heads import MultiHead


@register(
    "channel",
    aliases=("mdta",),
    paper="Zamir et al. 2022 (Restormer)",
    complexity="O(N)",
    symmetries={"translation"},
)
class ChannelAttention(MultiHead):
    """Attention between channels, after a depthwise convolution (Restormer's MDTA).

    Args:
        dim, num_heads, qkv_bias, qk_norm, proj_drop: As for `QKVAttention`.
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        proj_drop: float = 0.0,
    ) -> None:
        super().__init__(
            dim, num_heads=num_heads, qkv_bias=qkv_bias, qk_norm=qk_norm, proj_drop=proj_drop
        )
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias)
        self.proj = nn.Linear(dim, dim, bias=False)
        self.depthwise = nn.Conv2d(3 * dim, 3 * dim, 3, padding=1, groups=3 * dim, bias=False)
        self.temperature = nn.Parameter(torch.ones(self.num_heads))

    @fusable
    def forward(self, x: Tensor) -> Tensor:
        qkv = self.depthwise(self.qkv(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        q, k, v = qkv.unflatten(3, (3, self.num_heads, self.head_dim)).unbind(3)
        out = channel_attention(*self.apply_qk_norm(q, k), v, self.temperature)
        return self.apply_proj_drop(self.proj(out.flatten(3)))

    def _macs(self, height: int, width: int) -> int:
        attention = 2 * self.head_dim
        return height * width * self.dim * (4 * self.dim + 3 * 9 + attention)
