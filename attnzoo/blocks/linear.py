from typing import Unpack

from torch import Tensor

from ..ops import linear_attention
from ..registry import SYMMETRIES, register
from .heads import QKVOptions
from .qkv import QKVAttention


@register(
    "linear",
    paper="Katharopoulos et al. 2020",
    complexity="O(N)",
    symmetries=SYMMETRIES,
    departures=(
        "The original elu + 1, with no position term. FLatten and MB-TaylorFormer have other "
        "feature maps, and add a convolution"
    ),
)
class LinearAttention(QKVAttention):
    """Every query attends to every key, with a feature map in place of the softmax.

    Args:
        dim, num_heads, **options: As for `QKVAttention`.
    """

    def __init__(
        self, dim: int, *, num_heads: int | None = None, **options: Unpack[QKVOptions]
    ) -> None:
        super().__init__(dim, num_heads=num_heads, **options)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return linear_attention(q, k, v)

    def _macs(self, height: int, width: int) -> int:
        return self.macs_with(height, width, self.head_dim) + height * width * self.dim
