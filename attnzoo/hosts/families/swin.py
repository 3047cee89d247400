"""SwinIR and the models that kept its layer: DRCT, Swin2SR and SRFormer."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ..adapter import Adapter, HostAttention, has, holds, other_parts, weights_of
from ..bridge import MapSize, WindowBridge
from ..carry import square_table
from ..trial import agree, layers_agree

TABLE = "relative_position_bias_table"


def has_window_attention(layer: Any) -> bool:
    attention = getattr(layer, "attn", None)
    return holds(attention, nn.Linear, "qkv", "proj") and has(attention, TABLE, "num_heads")


def has_square_windows(layer: Any) -> bool:
    return all(
        isinstance(getattr(layer, name, None), int) for name in ("window_size", "shift_size")
    )


def read_window_attention(attention: Any, window: tuple[int, int], shift: int) -> HostAttention:
    weights = weights_of(qkv=attention.qkv, proj=attention.proj)
    return HostAttention(
        attention.qkv.in_features,
        attention.num_heads,
        "window",
        weights | {"bias": square_table(getattr(attention, TABLE), window)},
        {"window_size": max(window), "shift": shift},
        scale=getattr(attention, "scale", None),
        lost=other_parts(attention, "qkv", "proj", TABLE),
    )


def on_one_window(attention: nn.Module, x: Tensor) -> Tensor:
    return attention(x.flatten(1, 2))


def _on_tokens(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x.flatten(1, 2), tuple(x.shape[1:3]))


def _size_for_mask(size: tuple[int, int], *_: Any, **__: Any) -> MapSize:
    return MapSize(size[0], size[1])


def _makes_masks(layer: Any) -> bool:
    return has_square_windows(layer) and has(layer, "attn", "calculate_mask", "input_resolution")


class SwinIR(Adapter):
    looks_for = (
        f"SwinIR, DRCT: window_size, shift_size, calculate_mask, and `attn` with qkv, proj, {TABLE}"
    )

    @staticmethod
    def matches(layer: Any) -> bool:
        return _makes_masks(layer) and has_window_attention(layer)

    @property
    def window(self) -> tuple[int, int]:
        return self.layer.window_size, self.layer.window_size

    def read(self) -> HostAttention:
        return read_window_attention(self.layer.attn, self.window, self.layer.shift_size)

    def reproduces(self, block: nn.Module) -> bool:
        if not agree(self.layer.attn, on_one_window, block, self.window):
            return False
        # The shift and its mask are the layer's own code, which a copy may have changed too.
        takes_size = list(inspect.signature(self.layer.forward).parameters) == ["x", "x_size"]
        size = (self.layer.window_size, 2 * self.layer.window_size)
        return not takes_size or layers_agree(self, _on_tokens, block, size)

    def install(self, block: nn.Module, exact: bool) -> None:
        layer = self.layer
        layer.attn = WindowBridge(block, layer.attn)
        layer.window_size, layer.shift_size, layer.attn_mask = 1, 0, None
        # No map has this size, so the layer asks for a mask on every call.
        layer.input_resolution, layer.calculate_mask = (0, 0), _size_for_mask

    def _inexact(self, what: str, weights: dict[str, Tensor], *known: str) -> HostAttention:
        attention = self.layer.attn
        return HostAttention(
            attention.proj.out_features,
            attention.num_heads,
            "window",
            weights | weights_of(proj=attention.proj),
            {"window_size": self.layer.window_size, "shift": self.layer.shift_size},
            inexact=what,
            lost=other_parts(attention, "proj", *known),
        )


class Swin2SR(SwinIR):
    looks_for = "Swin2SR: that layer, with logit_scale and cpb_mlp in place of the table"

    @staticmethod
    def matches(layer: Any) -> bool:
        parts = ("logit_scale", "cpb_mlp", "relative_coords_table", "q_bias", "v_bias")
        return _makes_masks(layer) and has(layer.attn, "qkv", "proj", "num_heads", *parts)

    def read(self) -> HostAttention:
        attention = self.layer.attn
        table = 16 * attention.cpb_mlp(attention.relative_coords_table).sigmoid().flatten(0, -2)
        weights = {"qkv.weight": attention.qkv.weight, "bias": square_table(table, self.window)}
        if attention.q_bias is not None:
            no_key_bias = torch.zeros_like(attention.q_bias)
            weights["qkv.bias"] = torch.cat([attention.q_bias, no_key_bias, attention.v_bias])
        return self._inexact("cosine attention", weights, "qkv", "q_bias", "v_bias", "cpb_mlp")


class SRFormer(SwinIR):
    looks_for = "SRFormer: that layer, with q, kv and permuted_window_size in place of qkv"

    @staticmethod
    def matches(layer: Any) -> bool:
        return (
            _makes_masks(layer)
            and holds(layer.attn, nn.Linear, "q", "kv", "proj")
            and has(layer.attn, "permuted_window_size", "num_heads")
        )

    def read(self) -> HostAttention:
        # Its keys and values join those of 2×2 pixels. Here one pixel stands for all four.
        q, kv = weights_of(qkv=self.layer.attn.q), weights_of(qkv=self.layer.attn.kv)
        weights = {
            name: torch.cat([q[name], *(half for half in kv[name].chunk(2) for _ in range(4))])
            for name in q
        }
        return self._inexact("permuted attention", weights, "q", "kv")
