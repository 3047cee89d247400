"""The depthwise convolutions of Restormer's attention and feed-forward."""

import torch.nn.functional as F
from torch import Tensor

from .dispatch import operator
from .padding import Padding


@operator()
def depthwise_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, padding: Padding, gated: bool
) -> Tensor:
    """Convolves each channel of (B, H, W, C) by itself. `gated` returns gelu(half) · other half."""
    maps = padding.crop(x).permute(0, 3, 1, 2)
    y = F.conv2d(maps, weight, bias, padding=weight.shape[-1] // 2, groups=weight.shape[0])
    y = y.permute(0, 2, 3, 1)
    if gated:
        gate, value = y.chunk(2, -1)
        y = F.gelu(gate) * value
    return padding.pad(y)
