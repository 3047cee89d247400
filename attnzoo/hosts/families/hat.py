"""HAT: Swin's layer beside a convolution, and a layer whose windows of keys overlap."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from ...fusion import Norm
from .. import steps
from ..adapter import Adapter, FastPath, HostAttention, has, holds, noise, other_parts, weights_of
from ..bridge import WindowBridge
from .swin import TABLE, SwinIR, has_square_windows, has_window_attention


def _size_for_index(layer: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The layer hands its attention the table's index, so the map's size goes in its place."""
    given = dict(zip(("x", "x_size", "rpi_sa", "attn_mask"), args, strict=False)) | kwargs
    return (), given | {"rpi_sa": given["x_size"]}


def _by_offset(flat: Tensor, index: Tensor, window: int, wide: int) -> Tensor:
    """An (offsets, heads) table as our `bias`, by its `index` for each query and key."""
    offsets = torch.arange(1 - wide, window, device=index.device)
    query, key = offsets.clamp(min=0), (-offsets).clamp(min=0)
    pairs = index.view(window, window, wide, wide)
    return flat.T[:, pairs[query[:, None], query, key[:, None], key]].contiguous()


def _index(window: int, wide: int) -> Tensor:
    """The overlapping layers' index: key minus query, from an origin that makes some negative."""
    offsets = torch.arange(wide) - torch.arange(window)[:, None] + window - wide + 1
    index = offsets[:, None, :, None] * (window + wide - 1) + offsets[:, None]
    return index.reshape(window**2, wide**2)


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

    def forward(  # type: ignore[override]
        self, x: Tensor, x_size: tuple[int, int], rpi_sa: Tensor, attn_mask: Any
    ) -> Tensor:
        layer, attn, x = self.layer, self.layer.attn, steps.as_map(x, x_size)
        normed = steps.normalize(x, steps.norm(layer.norm1))
        squeeze, act, expand, gate = layer.conv_block.cab
        local = steps.convolve(act(steps.convolve(normed, squeeze)), expand)
        gains = gate.attention(local.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) * layer.conv_scale

        projections = steps.linear(attn.qkv), steps.linear(attn.proj)
        table = _by_offset(getattr(attn, TABLE), rpi_sa, *self.window)
        y = steps.windows(normed, None, *projections, table, self.window, self.shift, attn.scale)
        x = torch.addcmul(x + layer.drop_path(y), local, gains)
        x = steps.residual(x, steps.norm(layer.norm2), self.feed_forward, layer.drop_path)
        return x.flatten(1, 2)

    def sample(self) -> tuple[Any, ...]:
        x, size = super().sample()
        mask = steps.swin_mask(size, self.layer.window_size, self.layer.shift_size, x)
        return x, size, _index(*self.window), mask

    def install(self, block: nn.Module, exact: bool) -> None:
        self.layer.attn = WindowBridge(block, self.layer.attn)
        self.layer.window_size, self.layer.shift_size = 1, 0
        self.layer.register_forward_pre_hook(_size_for_index, with_kwargs=True)


class ShiftMask(FastPath):
    """The model builds Swin's mask on the CPU for each image, in several passes over gigabytes."""

    method = "calculate_mask"

    @staticmethod
    def matches(layer: Any) -> bool:
        return has(layer, "calculate_mask", "window_size", "relative_position_index_SA")

    def forward(self, x_size: tuple[int, int], dtype: torch.dtype = torch.float32) -> Tensor:
        like = self.layer.relative_position_index_SA.new_empty(0, dtype=dtype)
        return steps.swin_mask(x_size, self.layer.window_size, self.layer.window_size // 2, like)

    def sample(self) -> tuple[Any, ...]:
        size = 2 * self.layer.window_size, 3 * self.layer.window_size
        typed = "dtype" in inspect.signature(self.layer.calculate_mask).parameters
        return (size, torch.float32) if typed else (size,)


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

    def forward(self, x: Tensor, x_size: tuple[int, int], rpi: Tensor) -> Tensor:
        layer, x = self.layer, steps.as_map(x, x_size)
        window, wide = layer.window_size, layer.overlap_win_size
        table = _by_offset(getattr(layer, TABLE), rpi, window, wide)
        options = {"halo": (wide - window) // 2, "zero_pad": True, "scale": layer.scale}

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return ops.window_attention(q, k, v, window, 0, table, **options)

        def attention(x: Tensor, norm: Norm | None) -> Tensor:
            projections = steps.linear(layer.qkv), steps.linear(layer.proj)
            return steps.attention(x, norm, *projections, layer.num_heads, attend)

        x = steps.residual(x, steps.norm(layer.norm1), attention)
        x = steps.residual(x, steps.norm(layer.norm2), steps.feed_forward(layer.mlp))
        return x.flatten(1, 2)

    def sample(self) -> tuple[Any, ...]:
        window, wide = self.layer.window_size, self.layer.overlap_win_size
        x = noise(1, 2 * window**2, self.layer.qkv.in_features)
        return x, (window, 2 * window), _index(window, wide)

    def read(self) -> HostAttention:
        layer = self.layer
        window, wide, flat = layer.window_size, layer.overlap_win_size, getattr(layer, TABLE)
        table = _by_offset(flat, _index(window, wide).to(flat.device), window, wide)
        others = other_parts(layer, *self.ATTENTION, *self.REST)
        host = HostAttention(
            layer.qkv.in_features,
            layer.num_heads,
            "window",
            weights_of(qkv=layer.qkv, proj=layer.proj) | {"bias": table},
            {"window_size": layer.window_size, "shift": 0},
            scale=layer.scale,
            inexact="overlapping windows",
            keep=f"a swap would bypass its {', '.join(others)}" if others else "",
        )
        options = {"window_size": window, "halo": (wide - window) // 2}
        other = replace(host, kind="attnzoo.overlapping", options=options, inexact="")
        return replace(host, also=[other])

    def install(self, block: nn.Module, exact: bool) -> None:
        for name in [TABLE, *(n for n, _ in self.layer.named_children() if n not in self.REST)]:
            delattr(self.layer, name)
        self.layer.__class__ = PlainLayer
        self.layer.attn = block
