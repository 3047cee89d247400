from typing import Unpack

from torch import Tensor

from ..ops import window_attention
from ..ops.box import Box
from ..registry import register
from .base import positive
from .bias import relative_bias
from .heads import QKVOptions
from .order import Order, dealt, round_up
from .qkv import QKVAttention


@register(
    "grid",
    aliases=("omni-sr", "maxvit"),
    paper="Tu et al. 2022 (MaxViT); Wang et al. 2023 (Omni-SR)",
    complexity="O(N·w²)",
    departures=(
        "Those alternate it with window layers, and Omni-SR adds channel attention. "
        "A side that the window doesn't divide is mirrored"
    ),
)
class GridAttention(QKVAttention):
    """Attention within a sparse grid of pixels, spread over the whole map (MaxViT, Omni-SR).

    Args:
        dim, num_heads, **options: As for `QKVAttention`.
        window_size: How many pixels a grid has along each side.
        dilation: A fixed step between them, in place of one that grows with the map.
        rel_pos_bias: As for `WindowAttention`, in steps of the grid.
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        window_size: int = 8,
        dilation: int | None = None,
        rel_pos_bias: bool | str = True,
        **options: Unpack[QKVOptions],
    ) -> None:
        super().__init__(dim, num_heads=num_heads, **options)
        self.window_size = self.multiple = positive("window_size", window_size)
        self.dilation = None if dilation is None else positive("dilation", dilation)
        Box.fixed(window_size).check()
        self.rel_pos_bias = rel_pos_bias
        self.grid_bias = relative_bias(rel_pos_bias, self.num_heads, window_size)

    def forward(self, x: Tensor) -> Tensor:
        order = self.order(x)
        return order.undo(super().forward(order.apply(x)))

    def order(self, x: Tensor) -> Order:
        """Makes each grid a window, as a GPU would compile anew for every image's dilation."""
        return Order() if self.dilation else dealt(x, self.window_size)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        size, step = self.window_size, self.dilation or 1
        return window_attention(q, k, v, size, 0, self.grid_bias, dilation=step, scale=self.scale)

    def _macs(self, height: int, width: int) -> int:
        if self.dilation is None:
            height, width = (round_up(side, self.window_size) for side in (height, width))
        box = Box.fixed(self.window_size, dilation=self.dilation or 1)
        return self.macs_with(height, width, box.keys_per_query(height, width))
