"""What blocks with queries, keys and values share."""

import torch
from torch import Tensor, nn

from ..dispatch.fusable import fusable
from .base import Attention, head_count

INIT_STD = 0.02


class QKVAttention(Attention):
    """Projects to q, k and v, calls `attend`, and projects back. Subclasses write `attend`.

    Args:
        dim: The channels.
        num_heads: By default, the divisor of `dim` whose heads are nearest 32 wide.
    """

    def __init__(self, dim: int, *, num_heads: int | None = None) -> None:
        super().__init__(dim)
        self.num_heads = head_count(dim, num_heads)
        self.head_dim = dim // self.num_heads
        self.scale = self.head_dim**-0.5
        self.qkv = swin_linear(dim, 3 * dim)
        self.proj = swin_linear(dim, dim)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """All four tensors are (B, H, W, heads, head_dim)."""
        raise NotImplementedError

    @fusable
    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(3, (3, self.num_heads, self.head_dim)).unbind(3)
        return self.proj(self.attend(q, k, v).flatten(3))

    def macs_with(self, height: int, width: int, keys: int) -> int:
        """The MACs of both projections, and of attention to this many `keys` for each query."""
        return height * width * self.dim * (4 * self.dim + 2 * keys)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, num_heads={self.num_heads}"


def swin_linear(inputs: int, outputs: int) -> nn.Linear:
    """A linear layer, initialised as in Swin."""
    linear = nn.Linear(inputs, outputs)
    nn.init.normal_(linear.weight, std=INIT_STD)
    nn.init.zeros_(linear.bias)
    return linear


def bias_table(num_heads: int, window_size: int) -> nn.Parameter:
    """A learned logit for each head and each offset, query minus key."""
    side = 2 * window_size - 1
    return nn.Parameter(torch.randn(num_heads, side, side) * INIT_STD)
