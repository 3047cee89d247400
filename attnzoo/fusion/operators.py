"""Several steps of a transformer layer as one operator, so that a kernel may do them in one pass.

The residual stream `x` may carry zero channels after its real ones. `padding` describes those of
the hidden layer.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch import operator
from ..ops.attention import attend_within
from ..ops.box import Box
from ..ops.channel import channel_attention
from ..ops.precision import no_autocast
from ..ops.resample import resample, smooth_pixels
from .packing import unpack_qkv
from .padding import Padding, aligned
from .weights import Conv, Linear, Norm


def _real_stream(x: Tensor, norm: Norm | None, *linear: Any) -> Tensor:
    dim = linear[0].weight.shape[1] if norm is None else len(norm.weight)
    return Padding(dim, x.shape[-1]).real_channels(x)


def _real_hidden(x: Tensor, *args: Any) -> Tensor:
    return next(each for each in args if isinstance(each, Padding)).real_channels(x)


@operator(maps="x", real_channels=_real_stream)
def layer_norm(x: Tensor, norm: Norm) -> Tensor:
    padding = Padding(len(norm.weight), x.shape[-1])
    return padding.pad(norm(padding.crop(x)).to(x.dtype))


@operator(maps="x", real_channels=_real_stream)
def norm_linear(
    x: Tensor, norm: Norm | None, linear: Linear, padding: Padding
) -> tuple[Tensor, Tensor | None]:
    """linear(norm(x)), and after a norm, `x` itself.

    Take the residual from there: a kernel then sums the two gradients of `x` as it goes.
    """
    real = Padding(linear.weight.shape[1], x.shape[-1]).crop(x)
    if norm is None:
        return padding.pad(linear(real)), None
    return padding.pad(linear(norm(real))), x


@operator(maps="hidden x", real_channels=_real_hidden)
def linear_add(
    hidden: Tensor, padding: Padding, gelu: bool, linear: Linear, x: Tensor | None
) -> Tensor:
    """x + linear(hidden), where `hidden` may pass through a GELU first."""
    hidden = padding.crop(hidden)
    y = linear(F.gelu(hidden) if gelu else hidden)
    return y if x is None else x + Padding(y.shape[-1], x.shape[-1]).pad(y)


@operator(maps="x", real_channels=_real_stream)
def mlp(x: Tensor, norm: Norm, fc1: Linear, fc2: Linear, padding: Padding) -> Tensor:
    """x + fc2(gelu(fc1(norm(x))))"""
    hidden, residual = norm_linear(x, norm, fc1, padding)
    return linear_add(hidden, padding, True, fc2, residual)


@operator(maps="x", real_channels=_real_hidden)
def depthwise_conv(x: Tensor, conv: Conv, padding: Padding, gated: bool) -> Tensor:
    """Convolves each channel by itself. `gated` returns gelu(one half) · the other half."""
    y = conv(padding.crop(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    if gated:
        gate, value = y.chunk(2, -1)
        y = F.gelu(gate) * value
    return padding.pad(y)


@operator(maps="x", real_channels=_real_stream)
def linear_depthwise(
    x: Tensor, norm: Norm | None, linear: Linear, conv: Conv, padding: Padding
) -> tuple[Tensor, Tensor | None]:
    """`norm_linear`, whose first result goes on through `conv`."""
    wide, residual = norm_linear(x, norm, linear, padding)
    return depthwise_conv(wide, conv, padding, False), residual


@operator(maps="x", real_channels=_real_stream)
def gated_mlp(
    x: Tensor, norm: Norm, fc1: Linear, conv: Conv, fc2: Linear, padding: Padding
) -> Tensor:
    """x + fc2(gelu(a) · b), where a and b are the halves of conv(fc1(norm(x)))."""
    hidden, residual = norm_linear(x, norm, fc1, padding)
    return linear_add(depthwise_conv(hidden, conv, padding, True), padding, False, fc2, residual)


@operator(maps="x")
def gelu_and_local(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """h + gelu(conv(h)), where h is gelu(x), and conv is depthwise and keeps the size."""
    hidden = F.gelu(x)
    planes = F.conv2d(hidden.permute(0, 3, 1, 2), weight, bias, padding="same", groups=x.shape[3])
    return hidden + F.gelu(planes.permute(0, 2, 3, 1))


@operator(maps="x residual")
def convolve(x: Tensor, conv: Any, shuffle: int, residual: Tensor | None, exact: bool) -> Tensor:
    """`fusion.convolve`. Its definition also takes a module, where a kernel takes only a `Conv`."""
    channels = conv.weight.shape[1] * conv.groups if isinstance(conv, Conv) else conv.in_channels
    maps = x[..., :channels].permute(0, 3, 1, 2)
    with no_autocast(x) if exact else nullcontext():
        y = conv(maps.to(conv.weight.dtype) if exact else maps).permute(0, 2, 3, 1)
    if shuffle > 1:
        batch, height, width, outputs = y.shape
        parts = y.unflatten(3, (outputs // shuffle**2, shuffle, shuffle)).permute(0, 1, 4, 2, 5, 3)
        y = parts.reshape(batch, height * shuffle, width * shuffle, outputs // shuffle**2)
    return y if residual is None else residual + Padding(y.shape[3], residual.shape[3]).pad(y)


@operator(maps="x")
def convolve_tiles(x: Tensor, conv: Conv) -> Tensor:
    """`convolve`, where rounding may depend on a pixel's place in a tile, and spread within it.

    Our restorers, whose symmetries are measured, don't use it. The result has x's layout.
    """
    return convolve(x, conv, 1, None, False)


def attention_layer(
    x: Tensor,
    norm: Norm | None,
    qkv: Linear,
    proj: Linear,
    num_heads: int,
    heads: Padding,
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """proj(attend(*qkv(x))), or given a `norm`, x + the same of norm(x)."""
    packed, residual = norm_linear(x, norm, qkv, heads)
    out = attend(*unpack_qkv(packed.unflatten(3, (3, num_heads, heads.padded))))
    return linear_add(out.flatten(3), heads, False, proj, residual)


@operator("fused attention", maps="x", real_channels=_real_stream)
def window_layer(
    x: Tensor,
    norm: Norm | None,
    qkv: Linear,
    proj: Linear,
    num_heads: int,
    heads: Padding,
    bias: Tensor | None,
    box: Box,
    scale: float,
) -> Tensor:
    """`attention_layer` for fixed windows, whose q, k and v a kernel may keep to itself."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend_within(box, q, k, v, bias, scale=scale)

    return attention_layer(x, norm, qkv, proj, num_heads, heads, attend)


def channel_layer(
    x: Tensor,
    norm: Norm | None,
    qkv: Linear,
    conv: Conv,
    proj: Linear,
    temperature: Tensor,
    qk_norm: Callable[[Padding, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None,
) -> Tensor:
    """`attention_layer` for attention between channels, whose q, k and v pass through `conv`."""
    heads = aligned(proj.weight.shape[1] // len(temperature), x)
    packed, residual = linear_depthwise(x, norm, qkv, conv, heads)
    q, k, v = unpack_qkv(packed.unflatten(3, (3, len(temperature), heads.padded)))
    q, k = qk_norm(heads, q, k) if qk_norm else (q, k)
    mask = torch.where(heads.real_channels(q), 0, -torch.inf) if heads.size < heads.padded else None
    out = channel_attention(q, k, v, temperature, mask).flatten(3)
    return linear_add(out, heads, False, proj, residual)


def _both_smooth(k: Tensor, v: Tensor, weights: Any, radius: int, heads: Padding) -> Tensor:
    k, v = heads.crop(k), heads.crop(v)
    return smooth_pixels(k, weights[0], radius) & smooth_pixels(v, weights[1], radius)


@operator(maps="k v", real_channels=_real_hidden, smooth=_both_smooth)
def resample_pair(
    k: Tensor, v: Tensor, weights: tuple[Tensor, Tensor], radius: int, heads: Padding
) -> tuple[Tensor, Tensor]:
    """`ops.resample` of keys and values, each with its own weight."""
    k, v = resample(heads.crop(k), weights[0], radius), resample(heads.crop(v), weights[1], radius)
    return heads.pad(k), heads.pad(v)
