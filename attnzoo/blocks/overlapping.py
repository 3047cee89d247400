from typing import Unpack

from torch import Tensor

from ..ops import window_attention
from ..ops.box import Box
from ..registry import register
from .base import positive, whole
from .bias import relative_bias
from .heads import QKVOptions
from .qkv import QKVAttention


@register(
    "overlapping",
    aliases=("hat", "oca"),
    paper="Chen et al. 2023 (HAT)",
    complexity="O(N·(w + 2·halo)²)",
    departures="HAT has one such layer a group, after window layers with a channel attention",
)
class OverlappingAttention(QKVAttention):
    """A window's queries attend to a larger window, with zeros beyond the map (HAT's OCA).

    Args:
        dim, num_heads, **options: As for `QKVAttention`.
        window_size: The side of a window of queries.
        halo: How far its keys reach beyond it. By default a quarter of it, as in HAT.
        rel_pos_bias: As for `WindowAttention`.
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        window_size: int = 16,
        halo: int | None = None,
        rel_pos_bias: bool | str = True,
        **options: Unpack[QKVOptions],
    ) -> None:
        super().__init__(dim, num_heads=num_heads, **options)
        self.window_size = self.multiple = positive("window_size", window_size)
        self.halo = window_size // 4 if halo is None else whole("halo", halo)
        Box.fixed(window_size, halo=self.halo).check()
        self.rel_pos_bias = rel_pos_bias
        self.bias = relative_bias(rel_pos_bias, self.num_heads, window_size + self.halo)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        size, halo = self.window_size, self.halo
        return window_attention(
            q, k, v, size, bias=self.bias, halo=halo, zero_pad=True, scale=self.scale
        )

    def _macs(self, height: int, width: int) -> int:
        return self.macs_with(height, width, (self.window_size + 2 * self.halo) ** 2)
