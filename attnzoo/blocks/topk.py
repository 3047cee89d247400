from typing import Unpack

from torch import Tensor

from ..ops import topk_attention
from ..ops.topk import check_topk, topk_keys
from ..registry import SYMMETRIES, register
from .base import positive
from .bias import relative_bias
from .heads import QKVOptions
from .qkv import QKVAttention


@register(
    "topk",
    aliases=("knn",),
    paper="Wang et al. 2022 (KVT); Tian et al. 2024 (IPG); Long et al. 2025 (PFT)",
    complexity="O(N·w²)",
    symmetries={"translation"},
    departures=(
        "Their common idea, and none of them exactly: keys come from a sliding window, every "
        "query keeps as many (unlike IPG), and every layer chooses afresh (unlike PFT)"
    ),
)
class TopKAttention(QKVAttention):
    """Each query keeps only its best keys from a large window centred on it.

    Args:
        dim, num_heads, **options: As for `QKVAttention`.
        window_size, rel_pos_bias: As for `SlidingAttention`.
        top_k: How many keys a query keeps.
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        window_size: int = 21,
        top_k: int = 64,
        rel_pos_bias: bool | str = True,
        **options: Unpack[QKVOptions],
    ) -> None:
        super().__init__(dim, num_heads=num_heads, **options)
        check_topk(positive("window_size", window_size), positive("top_k", top_k))
        self.window_size, self.top_k, self.rel_pos_bias = window_size, top_k, rel_pos_bias
        self.bias = relative_bias(rel_pos_bias, self.num_heads, window_size)

    @property
    def _symmetries(self) -> frozenset[str]:
        return frozenset({"translation"} if self.rel_pos_bias else SYMMETRIES)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return topk_attention(q, k, v, self.window_size, self.top_k, self.bias, scale=self.scale)

    def _macs(self, height: int, width: int) -> int:
        keys = sum(topk_keys(self.window_size, self.top_k, height, width))
        return self.macs_with(height, width, 0) + height * width * self.dim * keys
