"""Restormer's U-shaped backbone (Zamir et al. 2022), with any attention block."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from attnzoo.blocks.base import positive, switch
from attnzoo.fusion import convolve
from attnzoo.ops.precision import compute_dtype
from attnzoo.registry import Spec

from .base import Restorer
from .layers import (
    GatedFeedForward,
    Layer,
    conv3x3,
    each_layer,
    hidden_width,
    norm_type,
    ramp_drop_path,
)


class Restormer(Restorer):
    """Each level halves the map's sides and doubles its channels. The image keeps its size.

    With `dual_pixel`, the input is two views, stacked as channels, and the output is one image.
    """

    def __init__(
        self,
        *,
        attention: Spec | Sequence[Spec],
        dim: int,
        depths: Sequence[int],
        refinement_depth: int,
        num_heads: Sequence[int],
        mlp_ratio: float,
        scale: int = 1,
        in_channels: int = 3,
        norm_bias: bool = True,
        dual_pixel: bool = False,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__(in_channels, scale)
        if scale != 1:
            raise ValueError(f"a U-shaped restorer keeps the size, so its scale is 1, not {scale}")
        levels = len(depths) if isinstance(depths, Sequence) else 0
        if levels < 2 or not isinstance(num_heads, Sequence) or len(num_heads) != levels:
            raise ValueError("depths and num_heads must each list the same two or more levels")
        if positive("dim", dim) % 2:
            raise ValueError(f"dim must be even, not {dim}")
        if not all(isinstance(n, int) and n >= 0 for n in (*depths, refinement_depth)):
            raise ValueError(f"depths count layers, but got {depths} and {refinement_depth!r}")
        if switch("dual_pixel", dual_pixel):
            if in_channels % 2:
                raise ValueError(f"two views need an even in_channels, not {in_channels}")
            self.out_channels = in_channels // 2
        self.stride = 2 ** (levels - 1)
        norm = norm_type(switch("norm_bias", norm_bias))
        rising = range(levels - 2, -1, -1)
        layer_levels = [i for i in (*range(levels), *rising) for _ in range(depths[i])]
        blocks = iter(each_layer(attention, layer_levels + [0] * refinement_depth))

        def layer(width: int, level: int, index: int) -> Layer:
            feed_forward = GatedFeedForward(width, hidden_width(width, mlp_ratio), bias=False)
            place = {"layer_index": index, "level": level, "num_heads": num_heads[level]}
            return Layer(width, next(blocks), feed_forward, norm, **place)

        def stage(width: int, level: int, depth: int) -> nn.Sequential:
            return nn.Sequential(*(layer(width, level, index) for index in range(depth)))

        widths = [dim * 2**level for level in range(levels)]
        self.first = conv3x3(in_channels, dim, bias=False)
        self.encoders = nn.ModuleList(stage(widths[i], i, depths[i]) for i in range(levels))
        self.downs = nn.ModuleList(conv3x3(width, width // 2, False) for width in widths[:-1])
        self.ups = nn.ModuleList(conv3x3(widths[i + 1], 4 * widths[i], False) for i in rising)
        # The top level keeps both halves of its concatenation.
        self.merges = nn.ModuleList(
            nn.Linear(2 * widths[i], widths[i], bias=False) if i else nn.Identity() for i in rising
        )
        self.decoders = nn.ModuleList(stage(widths[max(i, 1)], i, depths[i]) for i in rising)
        self.refinement = stage(2 * dim, 0, refinement_depth)
        self.last = conv3x3(2 * dim, self.out_channels, bias=False)
        self.skip = nn.Linear(dim, 2 * dim, bias=False) if dual_pixel else None
        ramp_drop_path(self.layers(), drop_path)

    def restore(self, image: Tensor) -> Tensor:
        pixels = image.permute(0, 2, 3, 1).contiguous()
        x = convolve(pixels, self.first, exact=True).to(compute_dtype(image))
        shallow = None if self.skip is None else self.skip(x)
        x = self.encoders[0](x)
        skips = []
        for down, encoder in zip(self.downs, self.encoders[1:], strict=True):
            skips.append(x)
            x = encoder(_pixel_unshuffle(convolve(x, down)))
        for up, merge, decoder in zip(self.ups, self.merges, self.decoders, strict=True):
            x = decoder(merge(torch.cat([convolve(x, up, shuffle=2), skips.pop()], -1)))
        x = self.refinement(x) if shallow is None else self.refinement(x) + shallow
        result = convolve(x, self.last, exact=True).permute(0, 3, 1, 2)
        return image + result if shallow is None else result


def _pixel_unshuffle(x: Tensor) -> Tensor:
    """`F.pixel_unshuffle` by 2, for a channels-last map."""
    parts = x.unflatten(2, (x.shape[2] // 2, 2)).unflatten(1, (x.shape[1] // 2, 2))
    return parts.permute(0, 1, 3, 5, 2, 4).flatten(3)
