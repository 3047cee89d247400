from typing import Unpack

from torch import Tensor

from ..ops import window_attention
from ..ops.box import Box
from ..registry import register
from .base import positive
from .bias import relative_bias
from .heads import QKVOptions
from .qkv import QKVAttention


@register(
    "window",
    aliases=("wa", "swin"),
    paper="Liu et al. 2021 (Swin)",
    complexity="O(N·w²)",
    departures="Windows are cut off at the edge, where Swin rolls and masks with −100",
)
class WindowAttention(QKVAttention):
    """Attention within fixed windows, which every second layer shifts by half (Swin).

    Args:
        dim, num_heads, **options: As for `QKVAttention`.
        window_size: The window's side.
        shift: Where the windows start. By default, half a window if `layer_index` is odd.
        rel_pos_bias: Whether a table by offset is learned. "local" starts it favouring near keys.
        layer_index: The layer's place in its group, which a restorer supplies.
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        window_size: int = 8,
        shift: int | None = None,
        rel_pos_bias: bool | str = True,
        layer_index: int = 0,
        **options: Unpack[QKVOptions],
    ) -> None:
        super().__init__(dim, num_heads=num_heads, **options)
        self.window_size = self.multiple = positive("window_size", window_size)
        self.shift = layer_index % 2 * (window_size // 2) if shift is None else shift
        Box.fixed(window_size, self.shift).check()
        self.rel_pos_bias, self.layer_index = rel_pos_bias, layer_index
        self.bias = relative_bias(rel_pos_bias, self.num_heads, window_size)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return window_attention(q, k, v, self.window_size, self.shift, self.bias, scale=self.scale)

    def _macs(self, height: int, width: int) -> int:
        keys = Box.fixed(self.window_size).keys_per_query(height, width)
        return self.macs_with(height, width, keys)
