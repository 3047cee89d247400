"""SwinIR's backbone (Liang et al. 2021), with any attention block."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnzoo.blocks.base import positive, switch
from attnzoo.ops.conv import Output, convolve
from attnzoo.ops.linear import layer_norm
from attnzoo.ops.padding import aligned
from attnzoo.ops.precision import compute_dtype
from attnzoo.registry import Spec
from attnzoo.suggest import unknown

from .base import Restorer
from .layers import MLP, GatedFeedForward, Layer, conv3x3, each_layer, hidden_width

RGB_MEAN = (0.4488, 0.4371, 0.4040)
FEED_FORWARDS = {"mlp": MLP, "gated": GatedFeedForward}


class Group(nn.Module):
    """Transformer layers and a convolution, around which a residual runs."""

    def __init__(self, dim: int, layers: list[Layer]) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.conv = conv3x3(dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(self.layers(x), self.conv, Output(x.shape[-1], residual=x))


class DirectUpsampler(nn.Module):
    """One convolution and a pixel shuffle."""

    def __init__(self, dim: int, channels: int, scale: int) -> None:
        super().__init__()
        self.scale = scale
        self.last = conv3x3(dim, channels * scale**2)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.last, Output(shuffle=self.scale, unrounded=True))


class ClassicalUpsampler(nn.Module):
    """Pixel shuffles of 64 features, by 2 at a time where the scale allows."""

    FEATURES = 64

    def __init__(self, dim: int, channels: int, scale: int) -> None:
        super().__init__()
        self.factors = [2] * (scale.bit_length() - 1) if scale.bit_count() == 1 else [scale]
        self.first = conv3x3(dim, self.FEATURES)
        self.stages = nn.ModuleList(
            conv3x3(self.FEATURES, self.FEATURES * factor**2) for factor in self.factors
        )
        self.last = conv3x3(self.FEATURES, channels)

    def forward(self, x: Tensor) -> Tensor:
        x = F.leaky_relu(convolve(x, self.first, Output()))
        for conv, factor in zip(self.stages, self.factors, strict=True):
            x = convolve(x, conv, Output(shuffle=factor))
        return convolve(x, self.last, Output(unrounded=True))


UPSAMPLERS: dict[str, type[DirectUpsampler | ClassicalUpsampler]] = {
    "direct": DirectUpsampler,
    "classical": ClassicalUpsampler,
}


class SwinIR(Restorer):
    """With `image_skip`, the network learns only what a bilinear enlargement lacks."""

    mean: Tensor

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
    ) -> None:
        super().__init__(in_channels, scale)
        if feed_forward not in FEED_FORWARDS:
            raise unknown("feed_forward", feed_forward, FEED_FORWARDS)
        if upsampler not in UPSAMPLERS:
            raise unknown("upsampler", upsampler, UPSAMPLERS)
        if not isinstance(depths, Sequence) or not depths:
            raise ValueError(f"depths must list the layers of each group, not {depths!r}")
        self.dim, self.image_skip = positive("dim", dim), switch("image_skip", image_skip)
        hidden = hidden_width(dim, mlp_ratio)
        blocks = iter(each_layer(attention, sum(positive("a depth", n) for n in depths)))

        def layer(index: int) -> Layer:
            place = {"layer_index": index, "level": 0}
            place |= {"num_heads": num_heads} if num_heads else {}
            return Layer(dim, next(blocks), FEED_FORWARDS[feed_forward](dim, hidden), **place)

        mean = RGB_MEAN if in_channels == 3 else (0.0,) * in_channels
        self.register_buffer("mean", torch.tensor(mean), persistent=False)
        self.first = conv3x3(in_channels, dim)
        self.first_norm = nn.LayerNorm(dim)
        self.groups = nn.Sequential(*(Group(dim, [layer(i) for i in range(n)]) for n in depths))
        self.last_norm = nn.LayerNorm(dim)
        self.last = conv3x3(dim, dim)
        self.upsampler = UPSAMPLERS[upsampler](dim, in_channels, scale)
        if image_skip:
            with torch.no_grad():
                for parameter in self.upsampler.last.parameters():
                    parameter.mul_(0.01)

    def restore(self, image: Tensor) -> Tensor:
        restored = self.upsampler(self._features(image))
        if not self.image_skip:
            return (restored + self.mean).permute(0, 3, 1, 2)
        enlarged = F.interpolate(image, scale_factor=self.scale, mode="bilinear")
        return enlarged + restored.permute(0, 3, 1, 2)

    def _features(self, image: Tensor) -> Tensor:
        width = aligned(self.dim, image).padded
        centred = (image.permute(0, 2, 3, 1) - self.mean).contiguous()
        shallow = convolve(centred, self.first, Output(width, unrounded=True))
        shallow = shallow.to(compute_dtype(image))
        deep = self.groups(layer_norm(shallow, self.first_norm, self.dim))
        deep = layer_norm(deep, self.last_norm, self.dim)
        return convolve(deep, self.last, Output(width, residual=shallow))
