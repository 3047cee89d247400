from torch import Tensor

from ..ops.pooling import downsampled_attention
from ..registry import register
from ..suggest import unknown
from .base import positive
from .qkv import QKVAttention
from .sliding import TEAFORMER

POOLS = ("avg",)


def checked_pool(pool: str) -> str:
    if pool not in POOLS:
        raise unknown("pool", pool, POOLS)
    return pool


@register("downsampled", aliases=("dsa",), paper=TEAFORMER, complexity="O(N·grid²)")
class DownsampledAttention(QKVAttention):
    """Every query attends to a small grid of pooled keys and values (TEAFormer, eq. 6)."""

    pads_heads = True

    def __init__(
        self, dim: int, *, num_heads: int | None = None, grid: int = 4, pool: str = "avg"
    ) -> None:
        super().__init__(dim, num_heads=num_heads)
        self.grid, self.pool = positive("grid", grid), checked_pool(pool)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return downsampled_attention(q, k, v, self.scale, self.grid)

    def macs(self, height: int, width: int) -> int:
        return self.macs_with(height, width, self.grid**2)
