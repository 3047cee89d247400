"""What blocks with queries, keys and values share."""

import torch
from torch import Tensor, nn

from ..ops.layer import Windows, attention_layer
from ..ops.padding import Padding, aligned
from .base import Attention, head_count

INIT_STD = 0.02


class QKVAttention(Attention):
    """Projects to q, k and v, calls `attend`, and projects back. Subclasses write `attend`."""

    pads_heads = False
    """Set it in a class whose `attend` is right for heads that are padded with zero channels.

    A GPU then runs heads of 30 as fast as heads of 32. It is not inherited.
    """

    def __init__(self, dim: int, *, num_heads: int | None = None) -> None:
        super().__init__(dim)
        self.num_heads = head_count(dim, num_heads)
        self.head_dim = dim // self.num_heads
        self.scale = self.head_dim**-0.5
        self.qkv = swin_linear(dim, 3 * dim)
        self.proj = swin_linear(dim, dim)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.pads_heads = vars(cls).get("pads_heads", False)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """All four tensors are (B, H, W, heads, head_dim)."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self._mix(x, None)

    def fused_residual(self, x: Tensor, norm: nn.Module) -> Tensor | None:
        return self._mix(x, norm) if type(self).forward is QKVAttention.forward else None

    def _mix(self, x: Tensor, norm: nn.Module | None) -> Tensor:
        size = self.head_dim
        heads = aligned(size, x) if self.pads_heads else Padding(size, size)
        layers, sizes = (norm, self.qkv, self.proj), (self.dim, self.num_heads, heads)
        return attention_layer(x, *layers, *sizes, self.attend, self._as_plain_windows())

    def _as_plain_windows(self) -> Windows | None:
        """The window attention that `attend` is, if it is one."""
        return None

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
