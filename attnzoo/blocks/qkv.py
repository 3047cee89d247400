"""What blocks with queries, keys and values share."""

from typing import Unpack

import torch
from torch import Tensor, nn

from ..dispatch.fusable import fusable
from .heads import MultiHead, QKVOptions

INIT_STD = 0.02


class QKVAttention(MultiHead):
    """Projects to q, k and v, calls `attend`, and projects back. Subclasses write `attend`.

    Args:
        dim: The channels.
        num_heads: By default, the divisor of `dim` whose heads are nearest 32 wide.
        qk_dim: The width of each head of q and k, if not that of v.
        qkv_bias: Whether the projection to q, k and v has a bias. True by default.
        qk_norm: Whether each head of q and of k goes through a LayerNorm. False by default.
        proj_drop: The dropout rate of the result. 0 by default.
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        qk_dim: int | None = None,
        **options: Unpack[QKVOptions],
    ) -> None:
        super().__init__(dim, num_heads=num_heads, qk_dim=qk_dim, **options)
        self.qkv = swin_linear(dim, sum(self._qkv_widths()), self.qkv_options["qkv_bias"])
        self.proj = swin_linear(dim, dim)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """All four tensors are (B, H, W, heads, head_dim), but q and k may be `qk_dim` wide."""
        raise NotImplementedError

    @fusable
    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(x).split(self._qkv_widths(), 3)
        q, k, v = (part.unflatten(3, (self.num_heads, -1)) for part in parts)
        q, k = self.apply_qk_norm(q, k)
        return self.apply_proj_drop(self.proj(self.attend(q, k, v).flatten(3)))

    def macs_with(self, height: int, width: int, keys: int) -> int:
        """The MACs of both projections, and of attention to this many `keys` for each query."""
        return height * width * sum(self._qkv_widths()[1:]) * (2 * self.dim + keys)

    def _qkv_widths(self) -> list[int]:
        keys = self.num_heads * (self._qk_dim or self.head_dim)
        return [keys, keys, self.num_heads * self.head_dim]


def swin_linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    """A linear layer, initialised as in Swin."""
    linear = nn.Linear(inputs, outputs)
    nn.init.normal_(linear.weight, std=INIT_STD)
    nn.init.zeros_(linear.bias)
    if not bias:  # only now, so that a seed gives the same weights either way
        linear.register_parameter("bias", None)
    return linear


def last_outputs(linear: nn.Linear, count: int) -> nn.Linear:
    """Cuts a layer down to its last outputs."""
    linear.out_features = count
    for name, weight in list(linear.named_parameters()):
        setattr(linear, name, nn.Parameter(weight.detach()[-count:].clone()))
    return linear


def bias_table(num_heads: int, window_size: int) -> nn.Parameter:
    """A learned logit for each head and each offset, query minus key."""
    side = 2 * window_size - 1
    return nn.Parameter(torch.randn(num_heads, side, side) * INIT_STD)
