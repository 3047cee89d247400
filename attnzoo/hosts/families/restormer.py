"""Restormer's original layer, on (B, C, H, W) maps."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ...blocks import ChannelAttention
from ...fusion import Norm
from .. import steps
from ..adapter import (
    Adapter,
    HostAttention,
    add_biases,
    has,
    holds,
    noise,
    other_parts,
    weights_of,
)
from ..bridge import ChannelsFirstBridge

CONVOLUTIONS = {"qkv": "qkv", "depthwise": "qkv_dwconv", "proj": "project_out"}
"""By their names in our block."""


def read_norm(module: Any) -> Norm:
    """Restormer's own norms, of which the one without a bias keeps the mean."""
    bias = getattr(module.body, "bias", None)
    return Norm(module.body.weight, bias, 1e-5, bias is not None)


def feed_forward(ffn: Any) -> steps.Branch:
    """Restormer's gated one, which CRAFT and Omni-SR have too."""
    layers = steps.linear(ffn.project_in), steps.depthwise(ffn.dwconv)
    return lambda x, norm: steps.gated_mlp(x, norm, *layers, steps.linear(ffn.project_out))


class Restormer(Adapter):
    looks_for = "Restormer: `attn` with a temperature, and convolutions " + ", ".join(
        CONVOLUTIONS.values()
    )

    @staticmethod
    def matches(layer: Any) -> bool:
        attention = getattr(layer, "attn", None)
        return holds(attention, nn.Conv2d, *CONVOLUTIONS.values()) and has(
            attention, "temperature", "num_heads"
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1).contiguous()
        x = steps.residual(x, read_norm(self.layer.norm1), self.attention)
        x = steps.residual(x, read_norm(self.layer.norm2), feed_forward(self.layer.ffn))
        return x.permute(0, 3, 1, 2)

    def attention(self, x: Tensor, norm: Norm | None) -> Tensor:
        attn = self.layer.attn
        layers = steps.linear(attn.qkv), steps.depthwise(attn.qkv_dwconv)
        proj, temperature = steps.linear(attn.project_out), attn.temperature.flatten()
        return steps.channels(x, norm, *layers, proj, temperature)

    def sample(self) -> tuple[Any, ...]:
        # Channels last, as the layer before it will leave them.
        return (noise(1, 5, 6, self.layer.attn.qkv.in_channels).permute(0, 3, 1, 2),)

    def from_block(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        own, renamed = self.layer.attn.state_dict(), {}
        for key, x in weights.items():
            part, dot, kind = key.partition(".")
            name = CONVOLUTIONS.get(part, part) + dot + kind
            renamed[name] = x.reshape(own[name].shape)
        return renamed

    def read(self) -> HostAttention:
        attention = self.layer.attn
        parts = {name: getattr(attention, own) for name, own in CONVOLUTIONS.items()}
        weights = weights_of(**parts)
        for name in ("qkv.weight", "proj.weight"):
            weights[name] = weights[name].flatten(1)
        return HostAttention(
            attention.qkv.in_channels,
            attention.num_heads,
            "channel",
            weights | {"temperature": attention.temperature.flatten()},
            lost=other_parts(attention, "temperature", *CONVOLUTIONS.values()),
        )

    def place(self) -> Mapping[str, Any]:
        level = re.search(r"level(\d)", self.name)
        return {"level": int(level[1]) - 1 if level else 3 * ("latent" in self.name)}

    def prepare(self, block: nn.Module) -> None:
        if isinstance(block, ChannelAttention):
            add_biases(block, self.read().weights)

    def install(self, block: nn.Module, exact: bool) -> None:
        self.layer.attn = ChannelsFirstBridge(block, self.layer.attn)
