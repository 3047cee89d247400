"""CRAFT: rectangles beside a convolutional branch, which attention between channels joins."""

from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from ...fusion import Norm, operators
from ...fusion.padding import Padding
from .. import steps
from ..adapter import Adapter, Declined, FastPath, HostAttention, has, holds, noise, other_parts
from . import rectangles
from .hat import PlainLayer
from .restormer import feed_forward, read_norm


def _offsets(half: Any) -> Tensor:
    """(offsets, 2): each query minus key that a window has."""
    like = half.pos.pos_proj.weight
    sides = (torch.arange(1 - side, side) for side in rectangles.window_of(half))
    return torch.cartesian_prod(*sides).to(like)


def _index(half: Any) -> Tensor:
    """(queries, keys): their place among `_offsets`."""
    height, width = rectangles.window_of(half)
    places = (torch.arange(height)[:, None] * (2 * width - 1) + torch.arange(width)).flatten()
    return places[:, None] - places + places[-1]


class SwappedLayer(PlainLayer):
    def forward(self, x: Tensor, x_size: Any, params: Any = None, attn_mask: Any = None) -> Tensor:
        return super().forward(x, x_size)


class CRAFT(Adapter):
    looks_for = "CRAFT: a layer with qkv, proj, get_v, attns, shift_size, norms and mlp"
    ATTENTION, REST = ("qkv", "proj", "attns"), ("norm1", "norm2", "mlp")

    @staticmethod
    def matches(layer: Any) -> bool:
        parts = has(layer, "get_v", "attns", "shift_size", *CRAFT.REST)
        return parts and holds(layer, nn.Linear, "qkv", "proj")

    def forward(self, x: Tensor, x_size: Any, params: Any, attn_mask: Any = (None, None)) -> Tensor:
        layer, x = self.layer, steps.as_map(x, x_size)
        if any(layer.shift_size) and any(mask is not None for mask in attn_mask):
            raise Declined("it was given a mask, where CRAFT's shifted windows wrap round the map")
        offsets = params["biases_h"], params["biases_v"]

        def attention(x: Tensor, norm: Norm | None) -> Tensor:
            found = rectangles.attend(x, norm, layer, offsets, layer.shift_size, cyclic=True)
            return rectangles.project_with_values(*found, layer, None if norm is None else x)

        x = steps.residual(x, steps.norm(layer.norm1), attention)
        x = steps.residual(x, steps.norm(layer.norm2), steps.feed_forward(layer.mlp))
        return x.flatten(1, 2)

    def sample(self) -> tuple[Any, ...]:
        params: dict[str, Tensor] = {}
        side = max(rectangles.window_of(self.layer.attns[0]))
        for name, half in zip("hv", self.layer.attns, strict=True):
            params |= {f"biases_{name}": _offsets(half), f"rpi_sa_{name}": _index(half)}
        x = noise(1, 2 * side**2, self.layer.qkv.in_features)
        return x, (side, 2 * side), params, (None, None)

    def read(self) -> HostAttention:
        layer = self.layer
        offsets, lost = map(_offsets, layer.attns), other_parts(layer, *self.ATTENTION, *self.REST)
        return rectangles.read(layer, list(offsets), any(layer.shift_size), lost)

    def install(self, block: nn.Module, exact: bool) -> None:
        for name in [name for name, _ in self.layer.named_children() if name not in self.REST]:
            delattr(self.layer, name)
        self.layer.__class__ = SwappedLayer
        self.layer.attn = block


class HighFrequencies(FastPath):
    """A convolution of half of the channels, and a max pool of the others."""

    @staticmethod
    def matches(layer: Any) -> bool:
        convolutions = holds(layer, nn.Conv2d, "conv", "fc", "last_fc")
        return convolutions and has(layer, "max_pool", "mid_dim") and steps.is_gelu(layer.act)

    def forward(self, x: Tensor) -> Tensor:
        layer, x = self.layer, x.permute(0, 2, 3, 1).contiguous()
        low, high = (half.contiguous() for half in x.chunk(2, 3))
        high = steps.convolve(steps.convolve(high, layer.max_pool), layer.fc)
        both = torch.cat([steps.convolve(low, layer.conv), high], 3)
        return steps.project_add(both, steps.linear(layer.last_fc), x, True).permute(0, 3, 1, 2)

    def sample(self) -> tuple[Any, ...]:
        return (noise(1, self.layer.last_fc.in_channels, 5, 6),)


class HybridFusion(FastPath):
    """Restormer's layer, with its queries from the convolutional branch."""

    @staticmethod
    def matches(layer: Any) -> bool:
        attention = getattr(layer, "attn", None)
        convolutions = holds(attention, nn.Conv2d, "q", "q_dwconv", "kv", "kv_dwconv")
        return convolutions and has(attention, "temperature", "project_out") and has(layer, "ffn")

    def forward(self, low: Tensor, high: Tensor) -> Tensor:
        x, high = (each.permute(0, 2, 3, 1).contiguous() for each in (low, high))
        attn, whole = self.layer.attn, Padding(x.shape[3], x.shape[3])

        def heads(x: Tensor, norm: Norm | None, linear: Any, conv: Any) -> Tensor:
            layers = steps.linear(linear), steps.depthwise(conv)
            wide = operators.linear_depthwise(x, norm, *layers, whole)[0]
            return wide.unflatten(3, (-1, attn.num_heads, whole.size // attn.num_heads))

        def attention(x: Tensor, norm: Norm | None) -> Tensor:
            q = heads(high, None, attn.q, attn.q_dwconv).squeeze(3)
            k, v = heads(x, norm, attn.kv, attn.kv_dwconv).unbind(3)
            out = ops.channel_attention(q, k, v, attn.temperature.flatten()).flatten(3)
            proj = steps.linear(attn.project_out)
            return steps.project_add(out, proj, None if norm is None else x)

        x = steps.residual(x, read_norm(self.layer.norm1), attention)
        x = steps.residual(x, read_norm(self.layer.norm2), feed_forward(self.layer.ffn))
        return x.permute(0, 3, 1, 2)

    def sample(self) -> tuple[Any, ...]:
        return noise(2, 1, self.layer.attn.q.in_channels, 5, 6).unbind()
