"""timm's Swin, which pads after rolling, and shrinks a window to fit a short axis."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..adapter import Adapter, HostAttention, has
from ..bridge import MapSize, WindowBridge
from ..trial import agree
from .swin import has_window_attention, on_one_window, read_window_attention

Pair = tuple[int, int]


def _is_square(window: Pair, shift: Pair) -> bool:
    return window[0] == window[1] and shift[0] == shift[1]


class TimmBridge(WindowBridge):
    """With a `window`, it lays the map out as timm does. Without, the block sees it as it is."""

    window: Pair | None = None
    shift: Pair = (0, 0)

    def hold(self, block: nn.Module, exact: bool) -> None:
        self.block, self.window = block, self.window if exact else None

    def on_map(self, x: Tensor) -> Tensor:
        if self.window is None:
            return self.block(x)
        height, width = x.shape[1:3]
        below, right = -height % self.window[0], -width % self.window[1]
        square = _is_square(self.window, self.shift)
        if square and not (below or right):
            return self.block(x)
        back = (-self.shift[0], -self.shift[1])
        x = F.pad(x.roll(back, (1, 2)), (0, 0, 0, right, 0, below))
        if square:
            x = self.block(x.roll(self.shift, (1, 2))).roll(back, (1, 2))
        else:
            rows, columns = (self._cuts(x.shape[1 + axis], self.window, axis) for axis in (0, 1))
            strips = [[self.block(p) for p in row.split(columns, 2)] for row in x.split(rows, 1)]
            x = torch.cat([torch.cat(strip, 2) for strip in strips], 1)
        return x[:, :height, :width].roll(self.shift, (1, 2))

    def _cuts(self, length: int, window: Pair, axis: int) -> list[int]:
        """Pieces of a rolled axis in which unshifted square windows see what timm's do."""
        side, shift = window[axis], self.shift[axis]
        pieces = [length] if side == max(window) else [side] * (length // side)
        return [*pieces[:-1], pieces[-1] - shift, shift] if shift else pieces


def _size_for_mask(x: Tensor, *_: Any, **__: Any) -> MapSize:
    return MapSize(x.shape[1], x.shape[2])


def _refuse_resizing(*_: Any, **__: Any) -> None:
    raise RuntimeError("call set_input_size before attnzoo.swap, not after")


class TimmSwin(Adapter):
    looks_for = "timm's Swin: SwinIR's `attn`, in a layer with get_attn_mask and dynamic_mask"

    @staticmethod
    def matches(layer: Any) -> bool:
        parts = ("window_size", "shift_size", "window_area", "get_attn_mask", "dynamic_mask")
        return has(layer, *parts) and has_window_attention(layer)

    def read(self) -> HostAttention:
        window, shift = self.layer.window_size, self.layer.shift_size
        host = read_window_attention(self.layer.attn, window, shift[0] * _is_square(window, shift))
        if self.layer.attn.proj.in_features != host.dim:
            host.inexact, host.scale = "heads that don't add up to the width", None
        return host

    def place(self) -> Mapping[str, Any]:
        stage = re.search(r"layers[._](\d+)\.blocks", self.name)
        return {"level": int(stage[1]) if stage else 0}

    def reproduces(self, block: nn.Module) -> bool:
        return agree(self.layer.attn, on_one_window, block, self.layer.window_size)

    def install(self, block: nn.Module, exact: bool) -> None:
        layer = self.layer
        layer.attn = TimmBridge(block, layer.attn)
        if exact:
            layer.attn.window, layer.attn.shift = layer.window_size, layer.shift_size
        layer.window_size, layer.shift_size, layer.window_area = (1, 1), (0, 0), 1
        layer.attn_mask, layer.dynamic_mask, layer.get_attn_mask = None, True, _size_for_mask
        layer.set_input_size = _refuse_resizing
