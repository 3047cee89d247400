"""The depthwise convolutions of Restormer's attention and feed-forward."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from .dispatch import operator
from .linear import is_plain
from .padding import Padding


def depthwise_layer(x: Tensor, conv: Any, padding: Padding, gated: bool) -> Tensor:
    """`depthwise_conv` for a 3×3 `nn.Conv2d`. One that was hooked, wrapped or changed is called."""
    if is_plain(conv, nn.Conv2d) and (
        conv.kernel_size == (3, 3)
        and conv.padding == conv.dilation == conv.stride == (1, 1)
        and conv.padding_mode == "zeros"
        and conv.groups == conv.out_channels
    ):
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
