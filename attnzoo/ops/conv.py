"""A restorer's convolutions on (B, H, W, C) maps, with the steps that follow them."""

from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from .dispatch import operator
from .padding import Padding
from .precision import no_autocast


class Output(NamedTuple):
    """What becomes of a convolution's result, in this order."""

    width: int | None = None
    """Zero channels are added up to this many."""
    shuffle: int = 1
    """The factor of a pixel shuffle."""
    residual: Tensor | None = None
    unrounded: bool = False
    """Keeps it out of mixed precision, for a convolution that touches the image."""


@operator()
def convolve(x: Tensor, conv: Any, output: Output) -> Tensor:
    """Applies an `nn.Conv2d` to `x`, which may carry zero channels after its real ones."""
    maps = x[..., : conv.in_channels].permute(0, 3, 1, 2)
    with no_autocast(x) if output.unrounded else nullcontext():
        y = conv(maps.to(conv.weight.dtype) if output.unrounded else maps).permute(0, 2, 3, 1)
    y = Padding(conv.out_channels, output.width or conv.out_channels).pad(y)
    if (factor := output.shuffle) > 1:
        batch, height, width, channels = y.shape
        parts = y.unflatten(3, (channels // factor**2, factor, factor)).permute(0, 1, 4, 2, 5, 3)
        y = parts.reshape(batch, height * factor, width * factor, channels // factor**2)
    return y if output.residual is None else output.residual + y
