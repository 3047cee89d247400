from typing import Unpack

import torch
from torch import Tensor, nn

from ..dispatch.fusable import fusable
from ..ops.exact_pooling import polyphase_pool, slot_pool
from ..ops.pooling import downsampled_attention, pooled_attention
from ..registry import SYMMETRIES, register
from ..suggest import unknown
from .base import positive
from .heads import QKVOptions
from .qkv import QKVAttention
from .sliding import TEAFORMER


class Polyphase(nn.Module):
    """Averages over a grid that moves with the picture."""

    def __init__(self, dim: int, grid: int) -> None:
        super().__init__()
        self.dim, self.grid = dim, grid
        self.score = nn.Parameter(torch.randn(1, dim) * dim**-0.5)

    @fusable
    def forward(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return polyphase_pool(k, v, self.score, self.grid)

    def macs(self, height: int, width: int) -> int:
        return height * self.dim * (width + 2 * self.grid * (width + self.grid))


class Slots(nn.Module):
    """Averages with learned weights, which depend on what a token holds and not on where it is."""

    def __init__(self, dim: int, grid: int) -> None:
        super().__init__()
        self.dim, self.grid = dim, grid
        self.slots = nn.Parameter(torch.randn(grid**2, dim) * dim**-0.5)

    @fusable
    def forward(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return slot_pool(k, v, self.slots, self.grid)

    def macs(self, height: int, width: int) -> int:
        return 3 * height * width * self.slots.numel()


POOL_SYMMETRIES = {
    "avg": frozenset({"rotation", "flip"}),
    "polyphase": frozenset({"translation"}),
    "slots": frozenset(SYMMETRIES),
}


def learned_pooling(pool: str, dim: int, grid: int) -> Polyphase | Slots | None:
    """None for `avg`, which has no weights."""
    if pool not in tuple(POOL_SYMMETRIES):
        raise unknown("pool", pool, POOL_SYMMETRIES)
    if pool == "avg":
        return None
    return Polyphase(dim, grid) if pool == "polyphase" else Slots(dim, grid)


@register(
    "downsampled",
    aliases=("dsa",),
    paper=TEAFORMER,
    complexity="O(N·grid²)",
    symmetries=POOL_SYMMETRIES["avg"],
)
class DownsampledAttention(QKVAttention):
    """Every query attends to a small grid of pooled keys and values (TEAFormer, eq. 6).

    Args:
        dim, num_heads, **options: As for `QKVAttention`.
        grid: The grid's side.
        pool: "avg", or "polyphase" or "slots", which commute with shifts.
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        grid: int = 4,
        pool: str = "avg",
        **options: Unpack[QKVOptions],
    ) -> None:
        super().__init__(dim, num_heads=num_heads, **options)
        self.grid, self.pool = positive("grid", grid), pool
        self.pooling = learned_pooling(pool, dim, grid)

    @property
    def _symmetries(self) -> frozenset[str]:
        return POOL_SYMMETRIES[self.pool]

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.pooling is None:
            return downsampled_attention(q, k, v, self.scale, self.grid)
        keys, values = self.pooling(k, v)
        return pooled_attention(q, keys, values, self.scale)

    def _macs(self, height: int, width: int) -> int:
        pooling = 0 if self.pooling is None else self.pooling.macs(height, width)
        return self.macs_with(height, width, self.grid**2) + pooling
