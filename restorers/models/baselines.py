"""What scores the input itself, with a restorer's interface."""

from torch import Tensor, nn

from restorers.data.resize import upscale
from restorers.tasks.base import DUAL_CHANNELS

BICUBIC, IDENTITY = "bicubic", "identity"


class Bicubic(nn.Module):
    def __init__(self, scale: int, in_channels: int = 3) -> None:
        super().__init__()
        if scale < 1:
            raise ValueError(f"scale must be at least 1, not {scale}")
        self.scale, self.in_channels = scale, in_channels

    def forward(self, image: Tensor) -> Tensor:
        return upscale(image, self.scale)

    def macs(self, height: int, width: int) -> int:
        return 4 * self.in_channels * height * width * (self.scale + self.scale**2)


class Identity(nn.Module):
    """Of two dual-pixel views, it gives their mean."""

    scale = 1

    def __init__(self, in_channels: int = 3) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = 3 if in_channels == DUAL_CHANNELS else None

    def forward(self, image: Tensor) -> Tensor:
        if self.in_channels == DUAL_CHANNELS:
            return (image[:, :3] + image[:, 3:]) / 2
        return image.clone()

    def macs(self, height: int, width: int) -> int:
        return 0
