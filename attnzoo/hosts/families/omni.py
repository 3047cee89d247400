"""Omni-SR: attention between pixels and between channels, each in windows and then on grids."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ... import ops
from ...blocks.order import round_up
from ...dispatch import operator
from ...fusion import Norm, operators
from ...fusion.packing import unpack_qkv
from ...fusion.padding import Padding
from .. import steps
from ..adapter import Adapter, FastPath, HostAttention, has, holds, noise, other_parts, weights_of
from ..bridge import Bridge
from ..carry import square_table
from .restormer import feed_forward

PARTS, GRID = 13, 8  # how many parts a block has, and which of them attends on grids


def _split(x: Tensor, window: int, on_grids: bool) -> Tensor:
    """A map as (B, windows down, across, rows, columns, C). A grid is spread over the whole map."""
    sides = (window, -1) if on_grids else (-1, window)
    parts = x.unflatten(2, sides).unflatten(1, sides)
    return parts.permute(0, 2, 4, 1, 3, 5) if on_grids else parts.transpose(2, 3)


def _join(x: Tensor, on_grids: bool) -> Tensor:
    """Undoes `_split`."""
    parts = x.permute(0, 3, 1, 4, 2, 5) if on_grids else x.transpose(2, 3)
    return parts.reshape(len(x), x.shape[1] * x.shape[3], -1, x.shape[5])


def _norm(module: Any) -> Norm:
    return Norm(module.weight, module.bias, module.eps)


def _in_windows(x: Tensor, layer: Any, window: int) -> Tensor:
    attn, sides = layer.fn, (window, window)
    projections = steps.linear(attn.to_qkv), steps.linear(attn.to_out[0])
    if attn.with_pe:
        table = steps.swin_table(attn.rel_pos_bias.weight, sides)
    else:
        table = x.new_zeros(attn.heads, 2 * window - 1, 2 * window - 1)

    def attention(x: Tensor, norm: Norm | None) -> Tensor:
        return steps.windows(x, norm, *projections, table, sides, 0, attn.scale)

    return steps.residual(x, steps.norm(layer.norm), attention)


def _on_grids(x: Tensor, layer: Any, window: int) -> Tensor:
    dealt = _join(_split(x, window, True), False)
    return _join(_split(_in_windows(dealt, layer, window), window, False), True)


def _whole_windows(size: tuple[int, int], _: Any, __: Any, window: int, ___: bool) -> Any:
    return {"packed": tuple(round_up(side, window) for side in size)}


@operator("fused attention", maps="packed", sizes=_whole_windows)
def windowed_channel_attention(
    packed: Tensor, temperature: Tensor, window: int, across_windows: bool
) -> Tensor:
    """`ops.channel_attention` in each window, or over the pixels with one place in their windows.

    It takes q, k and v as (B, H, W, 3, heads, head_dim), and returns (B, H, W, C).
    """
    sets = _split(packed.flatten(3), window, False)
    sets = sets.permute(0, 3, 4, 1, 2, 5) if across_windows else sets
    q, k, v = unpack_qkv(sets.flatten(0, 2).contiguous().unflatten(3, packed.shape[3:]))
    out = ops.channel_attention(q, k, v, temperature)
    return _join(out.reshape(*sets.shape[:5], -1), across_windows)


def _between_channels(x: Tensor, layer: Any, across_windows: bool) -> Tensor:
    attn, whole = layer.fn, Padding(x.shape[3], x.shape[3])

    def attention(x: Tensor, norm: Norm | None) -> Tensor:
        layers = steps.linear(attn.qkv), steps.depthwise(attn.qkv_dwconv)
        wide = operators.linear_depthwise(x, norm, *layers, whole)[0]
        packed, temperature = wide.unflatten(3, (3, attn.heads, -1)), attn.temperature.flatten()
        out = windowed_channel_attention(packed, temperature, attn.ps, across_windows)
        return steps.project_add(out, steps.linear(attn.project_out), None if norm is None else x)

    return steps.residual(x, _norm(layer.norm), attention)


def _feed_forward(x: Tensor, layer: Any) -> Tensor:
    return steps.residual(x, _norm(layer.norm), feed_forward(layer.fn))


def _convolutions(x: Tensor, layer: Any) -> Tensor:
    expand, first_act, conv, second_act, excitation, project = layer.fn
    hidden = second_act(steps.convolve(first_act(steps.convolve(x, expand)), conv))
    gains = excitation.gate(hidden.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    return steps.convolve(hidden * gains, project, x)


def _block(x: Tensor, parts: Any) -> Tensor:
    window = parts[5].fn.ps
    x = _convolutions(x, parts[0])
    x = _feed_forward(_in_windows(x, parts[2], window), parts[4])
    x = _feed_forward(_between_channels(x, parts[5], False), parts[6])
    x = _feed_forward(_on_grids(x, parts[GRID], window), parts[10])
    return _feed_forward(_between_channels(x, parts[11], True), parts[12])


def _gated_by_region(x: Tensor, esa: Any) -> Tensor:
    narrow = steps.convolve(x, esa.conv1)
    coarse = esa.conv3(F.max_pool2d(esa.conv2(narrow.permute(0, 3, 1, 2)), 7, 3))
    regions = F.interpolate(coarse, x.shape[1:3], mode="bilinear").permute(0, 2, 3, 1)
    return x * steps.convolve(steps.convolve(narrow, esa.conv_f, regions), esa.conv4).sigmoid()


def _is_block(module: Any) -> bool:
    parts = getattr(module, "layer", None)
    whole = isinstance(parts, nn.Sequential) and len(parts) == PARTS
    return whole and OmniSR.matches(parts[2]) and OmniSR.matches(parts[GRID])  # type: ignore[index]


class OmniGroup(FastPath):
    """A whole group, since its parts hand each other the map in three layouts."""

    @staticmethod
    def matches(layer: Any) -> bool:
        if not (holds(layer, nn.Sequential, "residual_layer") and has(layer, "esa")):
            return False
        blocks = list(layer.residual_layer)[:-1]
        return bool(blocks) and all(map(_is_block, blocks))

    def forward(self, x: Tensor) -> Tensor:
        *blocks, conv = self.layer.residual_layer
        y = x = x.permute(0, 2, 3, 1).contiguous()
        for block in blocks:
            y = _block(y, block.layer)
        return _gated_by_region(steps.convolve(y, conv, x), self.layer.esa).permute(0, 3, 1, 2)

    def sample(self) -> tuple[Any, ...]:
        attention = self.layer.residual_layer[0].layer[5].fn
        side = round_up(16, attention.ps)  # `esa` pools 15 pixels
        return (noise(1, attention.qkv.in_channels, side, side + attention.ps),)


class PartitionBridge(Bridge):
    """Puts the windows, or the grids, together again for the block."""

    def __init__(self, block: nn.Module, replaced: Any, on_grids: bool) -> None:
        super().__init__(block, replaced)
        self.proj_drop, self.on_grids = replaced.to_out[-1], on_grids

    def forward(self, x: Tensor) -> Tensor:
        y = self.proj_drop(self.block(_join(x, self.on_grids).contiguous()))
        return _split(y, x.shape[3], self.on_grids)


class OmniSR(Adapter):
    """One attention between pixels, which takes its map already split."""

    looks_for = "Omni-SR: norm, and `fn` with to_qkv, to_out, heads and with_pe"

    @staticmethod
    def matches(layer: Any) -> bool:
        attention = getattr(layer, "fn", None)
        parts = has(layer, "norm") and has(attention, "heads", "scale", "with_pe")
        return parts and holds(attention, nn.Linear, "to_qkv") and has(attention, "to_out")

    @property
    def window(self) -> int:
        """Without a table, the layer learns its window from its input. Omni-SR's is 8."""
        attn = self.layer.fn
        return math.isqrt(len(attn.rel_pos_indices)) if attn.with_pe else 8

    @property
    def on_grids(self) -> bool:
        return self.name.rpartition(".")[2] == str(GRID)

    def forward(self, x: Tensor) -> Tensor:
        y = _in_windows(_join(x, False).contiguous(), self.layer, x.shape[3])
        return _split(y, x.shape[3], False)

    def sample(self) -> tuple[Any, ...]:
        return (noise(1, 1, 2, self.window, self.window, self.layer.fn.to_qkv.in_features),)

    def read(self) -> HostAttention:
        attn, known = self.layer.fn, ["to_qkv", "to_out"]
        weights = weights_of(qkv=attn.to_qkv, proj=attn.to_out[0])
        if attn.with_pe and not self.on_grids:  # a grid's offsets grow with the image
            weights["bias"] = square_table(attn.rel_pos_bias.weight, (self.window, self.window))
            known.append("rel_pos_bias")
        return HostAttention(
            attn.to_qkv.in_features,
            attn.heads,
            "window",
            weights,
            {"window_size": self.window, "shift": 0},
            scale=attn.scale,
            inexact="attention on grids" if self.on_grids else "",
            lost=other_parts(attn, *known),
        )

    def install(self, block: nn.Module, exact: bool) -> None:
        self.layer.fn = PartitionBridge(block, self.layer.fn, self.on_grids)
