from typing import Unpack, cast

import torch
from torch import Tensor, nn

from ..ops import window_attention
from ..ops.box import Box, Size, pair
from ..ops.precision import no_autocast
from ..registry import register
from .base import switch, whole
from .heads import QKVOptions
from .qkv import QKVAttention


class Rectangles(nn.Module):
    """Windows of one shape, with a bias that a small network makes from each offset."""

    def __init__(self, heads: int, window: tuple[int, int], shifted: bool, hidden: int) -> None:
        super().__init__()
        self.heads, self.window = heads, window
        self.shift = (window[0] // 2, window[1] // 2) if shifted else (0, 0)
        self.position = nn.Sequential(nn.Linear(2, hidden))
        for last in (False, False, True):  # a softmax would cancel the last layer's bias
            linear = nn.Linear(hidden, heads if last else hidden, bias=not last)
            self.position.extend([nn.LayerNorm(hidden), nn.ReLU(), linear])

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        sides = (torch.arange(1 - side, side, device=q.device) for side in self.window)
        offsets = torch.stack(torch.meshgrid(*sides, indexing="ij"), -1)
        with no_autocast(q):
            bias = self.position(offsets.to(self.position.get_parameter("0.weight").dtype))
        return window_attention(q, k, v, self.window, self.shift, bias.movedim(2, 0), scale=scale)

    def macs(self, height: int, width: int, head_dim: int) -> int:
        box = Box.fixed(self.window)
        weights = sum(x.weight.numel() for x in self.position if isinstance(x, nn.Linear))
        attention = 2 * height * width * self.heads * head_dim * box.keys_per_query(height, width)
        return attention + weights * box.rows.bias_side * box.columns.bias_side


@register(
    "rectangle",
    aliases=("dat", "cat", "rwin"),
    paper="Chen et al. 2022 (CAT), 2023 (DAT)",
    complexity="O(N·h·w)",
    departures=(
        "No convolution beside the attention, nor DAT's channel layers. Windows are cut off at "
        "the edge, where DAT pads with zero keys. Below 128 channels the bias network is 16 wide, "
        "not under 4. An odd head takes each shape in turn, for two layers"
    ),
)
class RectangleAttention(QKVAttention):
    """Wide windows on half of the heads and tall ones on the rest (CAT and DAT).

    Args:
        dim, num_heads, **options: As for `QKVAttention`.
        window_size: The first heads' (rows, columns). The others' window is its transpose.
        shifted: Whether windows start half a window in. By default, if `layer_index` is odd.
        layer_index: The layer's place in its group, which a restorer supplies.
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        window_size: Size = (8, 32),
        shifted: bool | None = None,
        layer_index: int = 0,
        **options: Unpack[QKVOptions],
    ) -> None:
        super().__init__(dim, num_heads=num_heads, **options)
        Box.fixed(window_size).check()
        self.window_size = pair("window", window_size)
        self.layer_index = whole("layer_index", layer_index)
        self.shifted = switch("shifted", layer_index % 2 == 1 if shifted is None else shifted)
        first = (self.num_heads + 1 - layer_index // 2 % 2) // 2
        shapes = (first, self.window_size), (self.num_heads - first, self.window_size[::-1])
        self.shapes = nn.ModuleList(
            Rectangles(heads, window, self.shifted, dim // 32 if dim >= 128 else 16)
            for heads, window in shapes
            if heads
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        parts = (x.split([shape.heads for shape in self.shapes], 3) for x in (q, k, v))
        each = zip(self.shapes, *parts, strict=True)
        return torch.cat([shape(*qkv, self.scale) for shape, *qkv in each], 3)

    def _macs(self, height: int, width: int) -> int:
        shapes = cast(list[Rectangles], self.shapes)
        attention = sum(shape.macs(height, width, self.head_dim) for shape in shapes)
        return self.macs_with(height, width, 0) + attention
