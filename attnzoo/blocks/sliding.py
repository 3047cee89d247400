from typing import Unpack

from torch import Tensor

from ..ops import sliding_attention
from ..ops.box import Box
from ..registry import SYMMETRIES, register
from .base import positive
from .bias import relative_bias
from .heads import QKVOptions
from .qkv import QKVAttention

TEAFORMER = "Hu et al. 2025 (TEAFormer)"


@register(
    "sliding",
    aliases=("skvsa", "natten"),
    paper=TEAFORMER,
    complexity="O(N·w²)",
    symmetries={"translation"},
)
class SlidingAttention(QKVAttention):
    """Each query attends to the window centred on it (TEAFormer, eq. 3 and 4).

    This is neighborhood attention.

    Args:
        dim, num_heads, **options: As for `QKVAttention`.
        window_size: The window's side, an odd number.
        dilation: The step between its keys.
        rel_pos_bias: Whether a table by offset is learned. "local" starts it favouring near keys.
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        window_size: int = 15,
        dilation: int = 1,
        rel_pos_bias: bool | str = True,
        **options: Unpack[QKVOptions],
    ) -> None:
        super().__init__(dim, num_heads=num_heads, **options)
        Box.around(positive("window_size", window_size), positive("dilation", dilation)).check()
        self.window_size, self.dilation = window_size, dilation
        self.rel_pos_bias = rel_pos_bias
        self.bias = relative_bias(rel_pos_bias, self.num_heads, window_size)

    @property
    def _symmetries(self) -> frozenset[str]:
        return frozenset({"translation"} if self.rel_pos_bias else SYMMETRIES)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        size, dilation = self.window_size, self.dilation
        return sliding_attention(q, k, v, size, dilation, self.bias, scale=self.scale)

    def _macs(self, height: int, width: int) -> int:
        keys = Box.around(self.window_size, self.dilation).keys_per_query(height, width)
        return self.macs_with(height, width, keys)
