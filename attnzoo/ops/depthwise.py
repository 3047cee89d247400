"""The depthwise convolutions of Restormer's attention and feed-forward."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from .dispatch import operator
from .linear import is_plain, linear_add, norm_linear
from .padding import Padding


@operator()
def linear_depthwise(
    x: Tensor, norm: nn.Module | None, linear: nn.Module, conv: Any, dim: int, padding: Padding
) -> tuple[Tensor, Tensor]:
    """`norm_linear`, whose first result goes on through `conv`."""
    wide, x = norm_linear(x, norm, linear, dim, padding)
    return _depthwise_layer(wide, conv, padding, False), x


@operator()
def gated_mlp(
    x: Tensor,
    norm: nn.Module,
    fc1: nn.Module,
    conv: Any,
    fc2: nn.Module,
    dim: int,
    padding: Padding,
) -> Tensor:
    """x + fc2(gelu(a) · b), where a and b are the halves of conv(fc1(norm(x)))."""
    hidden, x = norm_linear(x, norm, fc1, dim, padding)
    return linear_add(_depthwise_layer(hidden, conv, padding, True), padding, False, fc2, x)


def is_depthwise(conv: Any) -> bool:
    """A 3×3 `nn.Conv2d` of single channels, and not hooked, wrapped or changed."""
    return is_plain(conv, nn.Conv2d) and (
        conv.kernel_size == (3, 3)
        and conv.padding == conv.dilation == conv.stride == (1, 1)
        and conv.padding_mode == "zeros"
        and conv.groups == conv.out_channels
    )


def _depthwise_layer(x: Tensor, conv: Any, padding: Padding, gated: bool) -> Tensor:
    if is_depthwise(conv):
        return depthwise_conv(x, conv.weight, conv.bias, padding, gated)
    return _finish(conv(padding.crop(x).permute(0, 3, 1, 2)), padding, gated)


@operator()
def depthwise_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, padding: Padding, gated: bool
) -> Tensor:
    """Convolves each channel of (B, H, W, C) by itself. `gated` returns gelu(half) · other half."""
    maps = padding.crop(x).permute(0, 3, 1, 2)
    y = F.conv2d(maps, weight, bias, padding=weight.shape[-1] // 2, groups=weight.shape[0])
    return _finish(y, padding, gated)


def _finish(maps: Tensor, padding: Padding, gated: bool) -> Tensor:
    y = maps.permute(0, 2, 3, 1)
    if gated:
        gate, value = y.chunk(2, -1)
        y = F.gelu(gate) * value
    return padding.pad(y)
