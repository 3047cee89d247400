"""Restormer's original layer, on (B, C, H, W) maps."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ...blocks import ChannelAttention
from ..adapter import Adapter, HostAttention, add_biases, has, holds, other_parts, weights_of
from ..bridge import ChannelsFirstBridge
from ..trial import agree

CONVOLUTIONS = ("qkv", "qkv_dwconv", "project_out")


def _on_map(attention: nn.Module, x: Tensor) -> Tensor:
    return attention(x.permute(0, 3, 1, 2).contiguous()).permute(0, 2, 3, 1)


class Restormer(Adapter):
    looks_for = "Restormer: `attn` with a temperature, and convolutions " + ", ".join(CONVOLUTIONS)

    @staticmethod
    def matches(layer: Any) -> bool:
        attention = getattr(layer, "attn", None)
        return holds(attention, nn.Conv2d, *CONVOLUTIONS) and has(
            attention, "temperature", "num_heads"
        )

    def read(self) -> HostAttention:
        attention = self.layer.attn
        weights = weights_of(
            qkv=attention.qkv, proj=attention.project_out, depthwise=attention.qkv_dwconv
        )
        for name in ("qkv.weight", "proj.weight"):
            weights[name] = weights[name].flatten(1)
        return HostAttention(
            attention.qkv.in_channels,
            attention.num_heads,
            "channel",
            weights | {"temperature": attention.temperature.flatten()},
            lost=other_parts(attention, "temperature", *CONVOLUTIONS),
        )

    def place(self) -> Mapping[str, Any]:
        level = re.search(r"level(\d)", self.name)
        return {"level": int(level[1]) - 1 if level else 3 * ("latent" in self.name)}

    def prepare(self, block: nn.Module) -> None:
        if isinstance(block, ChannelAttention):
            add_biases(block, self.read().weights)

    def reproduces(self, block: nn.Module) -> bool:
        return agree(self.layer.attn, _on_map, block, (5, 6))

    def install(self, block: nn.Module, exact: bool) -> None:
        self.layer.attn = ChannelsFirstBridge(block, self.layer.attn)
