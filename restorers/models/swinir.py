"""SwinIR's backbone (Liang et al. 2021), with any attention block."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnzoo.blocks.base import positive, switch
from attnzoo.fusion import convolve, normalize, stream
from attnzoo.registry import Spec
from attnzoo.suggest import unknown

from .base import Restorer
from .layers import MLP, GatedFeedForward, Layer, conv3x3, each_layer, hidden_width, ramp_drop_path

RGB_MEAN = (0.4488, 0.4371, 0.4040)
FEATURES = 64  # of the classical and nearest upsamplers
FEED_FORWARDS = {"mlp": MLP, "gated": GatedFeedForward}


class Bottleneck(nn.Module):
    """Three convolutions through a quarter of the channels, in place of a wide one."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        narrow = positive("a quarter of dim", dim // 4)
        self.first, self.middle = conv3x3(dim, narrow), nn.Conv2d(narrow, narrow, 1)
        self.last = conv3x3(narrow, dim)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        for conv in (self.first, self.middle):
            x = F.leaky_relu(convolve(x, conv), 0.2)
        return convolve(x, self.last, residual=residual)


def _close_residual(x: Tensor, conv: nn.Module, residual: Tensor) -> Tensor:
    if isinstance(conv, Bottleneck):
        return conv(x, residual)
    return convolve(x, conv, residual=residual)


class Group(nn.Module):
    """Transformer layers and a convolution, around which a residual runs."""

    def __init__(self, layers: list[Layer], conv: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        return _close_residual(self.layers(x), self.conv, x)


class DirectUpsampler(nn.Module):
    """One convolution and a pixel shuffle."""

    def __init__(self, dim: int, channels: int, scale: int) -> None:
        super().__init__()
        self.scale = scale
        self.last = conv3x3(dim, channels * scale**2)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.last, shuffle=self.scale, exact=True)


class ClassicalUpsampler(nn.Module):
    """Pixel shuffles of 64 features, by 2 at a time where the scale allows."""

    def __init__(self, dim: int, channels: int, scale: int) -> None:
        super().__init__()
        self.factors = [2] * (scale.bit_length() - 1) if scale.bit_count() == 1 else [scale]
        self.first = conv3x3(dim, FEATURES)
        self.stages = nn.ModuleList(
            conv3x3(FEATURES, FEATURES * factor**2) for factor in self.factors
        )
        self.last = conv3x3(FEATURES, channels)

    def forward(self, x: Tensor) -> Tensor:
        x = F.leaky_relu(convolve(x, self.first))
        for conv, factor in zip(self.stages, self.factors, strict=True):
            x = convolve(x, conv, shuffle=factor)
        return convolve(x, self.last, exact=True)


class NearestUpsampler(nn.Module):
    """Doubles the map by repeating pixels, then convolves: the real-world models' upsampler."""

    def __init__(self, dim: int, channels: int, scale: int) -> None:
        super().__init__()
        if scale.bit_count() != 1:
            raise ValueError(f"the nearest upsampler's scale is a power of 2, not {scale}")
        self.first = conv3x3(dim, FEATURES)
        self.stages = nn.ModuleList(
            conv3x3(FEATURES, FEATURES) for _ in range(scale.bit_length() - 1)
        )
        self.refine, self.last = conv3x3(FEATURES, FEATURES), conv3x3(FEATURES, channels)

    def forward(self, x: Tensor) -> Tensor:
        x = F.leaky_relu(convolve(x, self.first))
        for conv in self.stages:
            x = x[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1).flatten(3, 4).flatten(1, 2)
            x = F.leaky_relu(convolve(x, conv), 0.2)
        x = F.leaky_relu(convolve(x, self.refine), 0.2)
        return convolve(x, self.last, exact=True)


UPSAMPLERS: dict[str, type[DirectUpsampler | ClassicalUpsampler | NearestUpsampler]] = {
    "direct": DirectUpsampler,
    "classical": ClassicalUpsampler,
    "nearest": NearestUpsampler,
}


class SwinIR(Restorer):
    """With `image_skip`, the network learns only what a bilinear enlargement lacks.

    The network sees the image less `mean`, times `img_range`.
    """

    mean: Tensor
    layer_type = Layer

    def __init__(
        self,
        *,
        attention: Spec | Sequence[Spec],
        dim: int,
        depths: Sequence[int],
        num_heads: int | None,
        mlp_ratio: float,
        upsampler: str,
        feed_forward: str = "mlp",
        scale: int = 4,
        in_channels: int = 3,
        image_skip: bool = False,
        bottleneck: bool = False,
        mean: Sequence[float] | None = None,
        img_range: float = 1.0,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__(in_channels, scale)
        if feed_forward not in FEED_FORWARDS:
            raise unknown("feed_forward", feed_forward, FEED_FORWARDS)
        if upsampler not in UPSAMPLERS:
            raise unknown("upsampler", upsampler, UPSAMPLERS)
        if not isinstance(depths, Sequence) or not depths:
            raise ValueError(f"depths must list the layers of each group, not {depths!r}")
        self.dim, self.image_skip = positive("dim", dim), switch("image_skip", image_skip)
        if not isinstance(img_range, int | float) or not 0 < img_range < math.inf:
            raise ValueError(f"img_range must be a number above 0, not {img_range!r}")
        self.img_range = img_range
        switch("bottleneck", bottleneck)
        hidden = hidden_width(dim, mlp_ratio)
        blocks = iter(each_layer(attention, [0] * sum(positive("a depth", n) for n in depths)))

        def layer(index: int) -> Layer:
            place: dict[str, Any] = {"layer_index": index, "level": 0}
            place |= {"num_heads": num_heads} if num_heads else {}
            mixer = FEED_FORWARDS[feed_forward](dim, hidden)
            return self.layer_type(dim, next(blocks), mixer, **place)

        def conv() -> nn.Module:
            return Bottleneck(dim) if bottleneck else conv3x3(dim, dim)

        self.register_buffer("mean", _mean(mean, in_channels), persistent=False)
        self.first = conv3x3(in_channels, dim)
        self.first_norm = nn.LayerNorm(dim)
        self.groups = nn.Sequential(*(Group([layer(i) for i in range(n)], conv()) for n in depths))
        self.last_norm = nn.LayerNorm(dim)
        self.last = conv()
        self.upsampler = UPSAMPLERS[upsampler](dim, in_channels, scale)
        ramp_drop_path(self.layers(), drop_path)
        if image_skip:
            with torch.no_grad():
                for parameter in self.upsampler.last.parameters():
                    parameter.mul_(0.01)

    def restore(self, image: Tensor) -> Tensor:
        restored = self.upsampler(self._features(image))
        if self.img_range != 1:
            restored = restored / self.img_range
        if not self.image_skip:
            return (restored + self.mean).permute(0, 3, 1, 2)
        enlarged = F.interpolate(image, scale_factor=self.scale, mode="bilinear")
        return enlarged + restored.permute(0, 3, 1, 2)

    def _features(self, image: Tensor) -> Tensor:
        centred = (image.permute(0, 2, 3, 1) - self.mean).contiguous()
        if self.img_range != 1:
            centred = centred * self.img_range
        shallow = stream(convolve(centred, self.first, exact=True))
        deep = self.groups(normalize(shallow, self.first_norm, self.dim))
        deep = normalize(deep, self.last_norm, self.dim)
        return _close_residual(deep, self.last, shallow)


def _mean(mean: Sequence[float] | None, channels: int) -> Tensor:
    if mean is None:
        mean = RGB_MEAN if channels == 3 else (0,) * channels
    numbers = isinstance(mean, Sequence) and all(isinstance(x, int | float) for x in mean)
    if not numbers or len(mean) != channels:
        raise ValueError(f"mean must list a number for each of {channels} channels, not {mean!r}")
    return torch.tensor([float(x) for x in mean])
