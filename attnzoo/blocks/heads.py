"""The heads, and the options, of every block with queries, keys and values."""

from typing import TypedDict

import torch.nn.functional as F
from torch import Tensor, nn

from .base import Attention, head_count, positive, probability, switch


class QKVOptions(TypedDict, total=False):
    """For `**options: Unpack[QKVOptions]`, which a block hands on to its base class."""

    qkv_bias: bool
    qk_norm: bool
    proj_drop: float


class MultiHead(Attention):
    """Leaves the projections to its subclasses. `QKVAttention` describes the arguments."""

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        qk_dim: int | None = None,
        qkv_bias: bool = True,
        qk_norm: bool = False,
        proj_drop: float = 0.0,
    ) -> None:
        super().__init__(dim)
        self.num_heads = head_count(dim, num_heads)
        self.head_dim = dim // self.num_heads
        self._qk_dim = None if qk_dim is None else positive("qk_dim", qk_dim)
        width = qk_dim or self.head_dim
        self.scale = width**-0.5
        # Not as attributes: a subclass may well have a layer named `qk_norm` or `proj_drop`.
        self.qkv_options = QKVOptions(
            qkv_bias=switch("qkv_bias", qkv_bias),
            qk_norm=switch("qk_norm", qk_norm),
            proj_drop=probability("proj_drop", proj_drop),
        )
        if qk_norm:
            self.q_norm, self.k_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def apply_qk_norm(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if not self.qkv_options["qk_norm"]:
            return q, k
        return self.q_norm(q).to(q.dtype), self.k_norm(k).to(k.dtype)

    def apply_proj_drop(self, y: Tensor) -> Tensor:
        rate = self.qkv_options["proj_drop"]
        return F.dropout(y, rate) if rate and self.training else y

    def extra_repr(self) -> str:
        return f"dim={self.dim}, num_heads={self.num_heads}"
