from typing import Unpack

import torch
from torch import Tensor, nn

from ..ops.box import Box
from ..ops.pooling import pooled_attention, tea_attention
from ..registry import register
from .adaptive import Offsets
from .base import positive, switch
from .downsampled import POOL_SYMMETRIES, learned_pooling
from .heads import QKVOptions
from .sliding import TEAFORMER, SlidingAttention


@register("tea", paper=TEAFORMER, complexity="O(N·(w² + grid²))")
class TEAttention(SlidingAttention):
    """Adaptive sliding plus downsampled attention, on shared q, k and v (TEAFormer, eq. 7).

    Args:
        dim, num_heads, window_size, dilation, rel_pos_bias, **options: As for `SlidingAttention`.
        offset_kernel: As for `AdaptiveAttention`.
        grid, pool: As for `DownsampledAttention`.
        adaptive: Whether keys and values are resampled at learned offsets.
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
        grid: int = 4,
        pool: str = "avg",
        adaptive: bool = True,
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
        self.offset_kernel, self.adaptive = offset_kernel, switch("adaptive", adaptive)
        self.grid, self.pool = positive("grid", grid), pool
        self.offsets = Offsets(dim, offset_kernel, window_size) if adaptive else None
        # With the pooled branch at zero, a new block computes what `sliding` does.
        self.alpha = nn.Parameter(torch.tensor([1.0, 0.0]))
        self.pooling = learned_pooling(pool, dim, grid)

    @property
    def _symmetries(self) -> frozenset[str]:
        local = {"translation"} if self.adaptive else super()._symmetries
        return POOL_SYMMETRIES[self.pool] & local

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.offsets is not None:
            k, v = self.offsets(k, v)
        if self.pooling is not None:
            keys, values = self.pooling(k, v)
            local = super().attend(q, k, v)
            return pooled_attention(q, keys, values, self.scale, local, self.alpha)
        box = Box.around(self.window_size, self.dilation)
        return tea_attention(q, k, v, self.bias, box, self.scale, self.grid, self.alpha)

    def _macs(self, height: int, width: int) -> int:
        pooled = 2 * height * width * self.grid**2 * self.dim
        parts = (part for part in (self.offsets, self.pooling) if part is not None)
        return super()._macs(height, width) + pooled + sum(x.macs(height, width) for x in parts)
