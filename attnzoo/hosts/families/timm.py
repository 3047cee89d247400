"""timm's Swin, which pads after rolling, and shrinks a window to fit a short axis."""

import re
from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from .. import steps
from ..adapter import HostAttention, has, noise
from ..bridge import MapSize, WindowBridge
from .swin import SwinIR, has_window_attention, read_window_attention


def _size_for_mask(x: Tensor, *_: Any, **__: Any) -> MapSize:
    return MapSize(x.shape[1], x.shape[2])


def _refuse_resizing(*_: Any, **__: Any) -> None:
    raise RuntimeError("call set_input_size before attnzoo.swap, not after")


class TimmSwin(SwinIR):
    looks_for = "timm's Swin: SwinIR's `attn`, in a layer with get_attn_mask and dynamic_mask"

    @staticmethod
    def matches(layer: Any) -> bool:
        parts = ("window_size", "shift_size", "window_area", "get_attn_mask", "dynamic_mask")
        return has(layer, *parts) and has_window_attention(layer)

    @property
    def window(self) -> tuple[int, int]:
        return self.layer.window_size

    @property
    def shift(self) -> tuple[int, int]:
        return self.layer.shift_size

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        layer = self.layer
        fits = x.shape[1] % self.window[0] == x.shape[2] % self.window[1] == 0
        attention = self.attention if fits else steps.called(self._padded_attention)
        x = steps.residual(x.contiguous(), steps.norm(layer.norm1), attention, layer.drop_path1)
        return steps.residual(x, steps.norm(layer.norm2), self.feed_forward, layer.drop_path2)

    def _padded_attention(self, x: Tensor) -> Tensor:
        height, width = x.shape[1:3]
        below, right = -height % self.window[0], -width % self.window[1]
        back = (-self.shift[0], -self.shift[1])
        x = F.pad(x.roll(back, (1, 2)), (0, 0, 0, right, 0, below))
        x = self.attention(x.roll(self.shift, (1, 2)), None).roll(back, (1, 2))
        return x[:, :height, :width].roll(self.shift, (1, 2))

    def sample(self) -> tuple[Any, ...]:
        self.layer.dynamic_mask = True  # its stored mask fits only a whole image
        height, width = self.window
        return (noise(1, height + 1, 2 * width, self.layer.attn.proj.out_features),)

    def read(self) -> HostAttention:
        window, shift = self.window, self.shift
        square = window[0] == window[1] and shift[0] == shift[1]
        host = read_window_attention(self.layer.attn, window, shift[0] * square)
        if self.layer.attn.proj.in_features != host.dim:
            host.inexact, host.scale = "heads that don't add up to the width", None
        return host

    def place(self) -> Mapping[str, Any]:
        stage = re.search(r"layers[._](\d+)\.blocks", self.name)
        return {"level": int(stage[1]) if stage else 0}

    def install(self, block: nn.Module, exact: bool) -> None:
        layer = self.layer
        layer.attn = WindowBridge(block, layer.attn)
        layer.window_size, layer.shift_size, layer.window_area = (1, 1), (0, 0), 1
        layer.attn_mask, layer.dynamic_mask, layer.get_attn_mask = None, True, _size_for_mask
        layer.set_input_size = _refuse_resizing
