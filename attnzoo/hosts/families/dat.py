"""DAT, whose layers take turns at attending within rectangles and between channels."""

from typing import Any

import torch
from torch import nn

from ..adapter import Adapter, HostAttention, has, holds, other_parts, weights_of
from ..bridge import TokenBridge
from ..carry import square_table


def _has_dat_attention(layer: Any, *parts: str) -> bool:
    attention = getattr(layer, "attn", None)
    shared = ("num_heads", "dwconv", "channel_interaction", "spatial_interaction")
    return holds(attention, nn.Linear, "qkv", "proj") and has(attention, *shared, *parts)


class DATSpatial(Adapter):
    looks_for = "DAT: `attn` with qkv, proj, dwconv, two interactions, split_size and attns"

    @staticmethod
    def matches(layer: Any) -> bool:
        return _has_dat_attention(layer, "split_size", "attns")

    def read(self) -> HostAttention:
        attention = self.layer.attn
        tables = [
            square_table(half.pos(half.rpe_biases), (half.H_sp, half.W_sp))
            for half in attention.attns
        ]
        return HostAttention(
            attention.qkv.in_features,
            attention.num_heads,
            "window",
            weights_of(qkv=attention.qkv, proj=attention.proj) | {"bias": torch.cat(tables)},
            scale=attention.attns[0].scale,
            inexact="rectangular windows",
            lost=other_parts(attention, "qkv", "proj", "attns"),
        )

    def install(self, block: nn.Module, exact: bool) -> None:
        self.layer.attn = TokenBridge(block, self.layer.attn)


class DATChannel(DATSpatial):
    looks_for = "DAT's channel layer: the same, with a temperature in place of the last two"

    @staticmethod
    def matches(layer: Any) -> bool:
        return _has_dat_attention(layer, "temperature")

    def read(self) -> HostAttention:
        attention = self.layer.attn
        reason = "no block equals DAT's gated channel attention, which complements the spatial"
        return HostAttention(
            attention.qkv.in_features, attention.num_heads, "channel", {}, keep=reason
        )
