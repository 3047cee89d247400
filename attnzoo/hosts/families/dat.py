"""DAT, whose layers take turns at attending within rectangles and between channels."""

from typing import Any

from torch import Tensor, nn

from ... import ops
from ...fusion import Conv, Norm, operators
from ...fusion.packing import unpack_qkv
from ...fusion.padding import Padding
from .. import steps
from ..adapter import Adapter, HostAttention, has, holds, noise, other_parts
from ..bridge import TokenBridge
from . import rectangles


def _has_dat_attention(layer: Any, *parts: str) -> bool:
    attention = getattr(layer, "attn", None)
    shared = ("num_heads", "dwconv", "channel_interaction", "spatial_interaction")
    return holds(attention, nn.Linear, "qkv", "proj") and has(attention, *shared, *parts)


def _local(values: Tensor, parts: Any) -> Tensor:
    """act(batch_norm(conv(values))). With fixed statistics, the norm goes into the weights."""
    conv, norm, act = parts
    fixed = type(norm) is nn.BatchNorm2d and not norm.training and norm.track_running_stats
    if not (fixed and norm.affine and conv.bias is not None):
        return act(steps.convolve(steps.convolve(values, conv), norm))
    weight, bias, groups = steps.depthwise(conv)
    gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
    bias = (bias - norm.running_mean) * gain + norm.bias
    folded = Conv(weight * gain[:, None, None, None], bias, groups)
    return act(operators.depthwise_conv(values, folded, Padding(groups, groups), False))


def _interact(attention: Any, by_channel: Tensor, by_pixel: Tensor, onto: Tensor | None) -> Tensor:
    """onto + proj(the sum of both maps), where each is gated by the other."""
    _, *network = attention.channel_interaction
    channels = by_pixel.mean((1, 2), keepdim=True)
    for part in network:
        channels = steps.convolve(channels, part)
    pixels = by_channel
    for part in attention.spatial_interaction:
        pixels = steps.convolve(pixels, part)
    mixed = (by_channel * channels.sigmoid()).addcmul_(by_pixel, pixels.sigmoid())
    return steps.project_add(mixed, steps.linear(attention.proj), onto)


class DATSpatial(Adapter):
    looks_for = "DAT: `attn` with qkv, proj, dwconv, two interactions, split_size and attns"

    @staticmethod
    def matches(layer: Any) -> bool:
        return _has_dat_attention(layer, "split_size", "attns")

    def forward(self, x: Tensor, x_size: tuple[int, int]) -> Tensor:
        layer, x = self.layer, steps.as_map(x, x_size)
        x = steps.residual(x, steps.norm(layer.norm1), self.attention, layer.drop_path)
        x = steps.residual(x, steps.norm(layer.norm2), self.feed_forward, layer.drop_path)
        return x.flatten(1, 2)

    def attention(self, x: Tensor, norm: Norm | None) -> Tensor:
        attn = self.layer.attn
        out, values = self.rectangles(x, norm)
        return _interact(attn, out, _local(values, attn.dwconv), None if norm is None else x)

    def rectangles(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
        attn = self.layer.attn
        shift = (0, 0) if attn.attn_mask_0 is None else attn.shift_size
        return rectangles.attend(x, norm, attn, [half.rpe_biases for half in attn.attns], shift)

    def feed_forward(self, x: Tensor, norm: Norm | None) -> Tensor:
        return rectangles.gated_feed_forward(self.layer.ffn, x, norm)

    def sample(self) -> tuple[Any, ...]:
        # Just past the longer shift. A batch norm of the map's mean needs two images.
        side = max(getattr(self.layer.attn, "split_size", [4])) // 2 + 1
        return noise(2, side * (side + 1), self.layer.attn.proj.out_features), (side, side + 1)

    def read(self) -> HostAttention:
        attn = self.layer.attn
        offsets, shifted = [half.rpe_biases for half in attn.attns], attn.attn_mask_0 is not None
        return rectangles.read(attn, offsets, shifted, other_parts(attn, "qkv", "proj", "attns"))

    def install(self, block: nn.Module, exact: bool) -> None:
        self.layer.attn = TokenBridge(block, self.layer.attn)


class DATChannel(DATSpatial):
    looks_for = "DAT's channel layer: the same, with a temperature in place of the last two"

    @staticmethod
    def matches(layer: Any) -> bool:
        return _has_dat_attention(layer, "temperature")

    def attention(self, x: Tensor, norm: Norm | None) -> Tensor:
        attn = self.layer.attn
        packed = steps.project(x, steps.linear(attn.qkv), norm)
        q, k, v = unpack_qkv(packed.unflatten(3, (3, attn.num_heads, -1)))
        out = ops.channel_attention(q, k, v, attn.temperature.flatten()).flatten(3)
        return _interact(attn, _local(v.flatten(3), attn.dwconv), out, None if norm is None else x)

    def read(self) -> HostAttention:
        attention = self.layer.attn
        reason = "no block equals DAT's gated channel attention, which complements the spatial"
        return HostAttention(
            attention.qkv.in_features, attention.num_heads, "channel", {}, keep=reason
        )
