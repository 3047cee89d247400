"""HAT: Swin's layer beside a convolution, and a layer whose windows of keys overlap."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ..adapter import Adapter, HostAttention, has, holds, other_parts, weights_of
from ..bridge import WindowBridge
from ..trial import agree
from .swin import TABLE, SwinIR, has_square_windows, has_window_attention


def _size_for_index(layer: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The layer hands its attention the table's index, so the map's size goes in its place."""
    given = dict(zip(("x", "x_size", "rpi_sa", "attn_mask"), args, strict=False)) | kwargs
    return (), given | {"rpi_sa": given["x_size"]}


def _on_one_window(attention: nn.Module, x: Tensor) -> Tensor:
    window = x.shape[1]
    steps = torch.arange(window, device=x.device)
    position = (steps[:, None] * (2 * window - 1) + steps).flatten()
    return attention(x.flatten(1, 2), rpi=position[:, None] - position + position[-1])


class HAT(SwinIR):
    looks_for = "HAT: SwinIR's `attn`, in a layer that takes (x, x_size, rpi_sa, attn_mask)"

    @staticmethod
    def matches(layer: Any) -> bool:
        return (
            has_square_windows(layer)
            and has_window_attention(layer)
            and list(inspect.signature(layer.forward).parameters)
            == ["x", "x_size", "rpi_sa", "attn_mask"]
        )

    def reproduces(self, block: nn.Module) -> bool:
        return agree(self.layer.attn, _on_one_window, block, self.window)

    def install(self, block: nn.Module, exact: bool) -> None:
        self.layer.attn = WindowBridge(block, self.layer.attn)
        self.layer.window_size, self.layer.shift_size = 1, 0
        self.layer.register_forward_pre_hook(_size_for_index, with_kwargs=True)


class PlainLayer(nn.Module):
    """What an overlapping layer becomes, since its attention is written into its `forward`."""

    norm1: nn.Module
    attn: nn.Module
    norm2: nn.Module
    mlp: nn.Module

    def forward(self, x: Tensor, x_size: tuple[int, int], rpi: Any = None) -> Tensor:
        x = x + self.attn(self.norm1(x).unflatten(1, x_size)).flatten(1, 2)
        return x + self.mlp(self.norm2(x))


class Overlapping(Adapter):
    looks_for = f"HAT's overlapping layer: overlap_win_size, qkv, proj, {TABLE}, norms and mlp"
    ATTENTION, REST = ("qkv", "proj", TABLE), ("norm1", "norm2", "mlp")

    @staticmethod
    def matches(layer: Any) -> bool:
        sizes = ("overlap_win_size", "window_size", "num_heads", "scale")
        return holds(layer, nn.Linear, "qkv", "proj") and has(
            layer, TABLE, *sizes, *Overlapping.REST
        )

    def read(self) -> HostAttention:
        layer = self.layer
        others = other_parts(layer, *self.ATTENTION, *self.REST)
        return HostAttention(
            layer.qkv.in_features,
            layer.num_heads,
            "window",
            weights_of(qkv=layer.qkv, proj=layer.proj) | {"bias": self._table()},
            {"window_size": layer.window_size, "shift": 0},
            scale=layer.scale,
            inexact="overlapping windows",
            keep=f"a swap would bypass its {', '.join(others)}" if others else "",
        )

    def _table(self) -> Tensor:
        """HAT counts key minus query from an origin that makes some indices negative."""
        flat = getattr(self.layer, TABLE)
        window, wide = self.layer.window_size, self.layer.overlap_win_size
        margin = (wide - window) // 2
        radius = window - 1 + margin
        index = margin + window - wide + 1 - torch.arange(-radius, radius + 1, device=flat.device)
        return flat[index[:, None] * (window + wide - 1) + index].permute(2, 0, 1)

    def install(self, block: nn.Module, exact: bool) -> None:
        for name in [TABLE, *(n for n, _ in self.layer.named_children() if n not in self.REST)]:
            delattr(self.layer, name)
        self.layer.__class__ = PlainLayer
        self.layer.attn = block
