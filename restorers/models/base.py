"""What every restorer does around its network."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

import attnzoo
from attnzoo.blocks.base import positive
from attnzoo.counting import traced_block_macs

from .layers import Layer
from .limits import MAX_CHANNELS, MAX_SCALE

HALF_PRECISION = frozenset({torch.float16, torch.bfloat16})


class Restorer(nn.Module):
    """Maps (B, C, H, W) images in [0, 1], of any size, to images `scale` times as large."""

    stride = 1
    """How much smaller than the image the deepest map is."""
    half_precision = HALF_PRECISION
    """The 16-bit types in which it can run."""

    def __init__(self, in_channels: int, scale: int) -> None:
        super().__init__()
        self.in_channels = self.out_channels = positive("in_channels", in_channels)
        self.scale = positive("scale", scale)
        if scale > MAX_SCALE:
            raise ValueError(f"scale is more than the limit of {MAX_SCALE}")
        if in_channels > MAX_CHANNELS:
            raise ValueError(f"in_channels is more than the limit of {MAX_CHANNELS:,}")
        self.built_with: dict[str, Any] = {}
        self.trained_for: dict[str, Any] | None = None

    def restore(self, image: Tensor) -> Tensor:
        """The network itself, on an image whose sides are multiples of `multiple`."""
        raise NotImplementedError

    def forward(self, image: Tensor) -> Tensor:
        if image.ndim != 4 or image.shape[1] != self.in_channels or not image.is_floating_point():
            raise ValueError(
                f"expected floats in [0, 1] of shape (B, {self.in_channels}, H, W), "
                f"but got {image.dtype} of shape {tuple(image.shape)}"
            )
        height, width = image.shape[2:]
        restored = self.restore(self.padded(image))
        return restored[:, :, : height * self.scale, : width * self.scale].contiguous()

    def padded(self, image: Tensor) -> Tensor:
        return _pad_to_multiple(image, self.multiple)

    def layers(self) -> list[Layer]:
        return [module for module in self.modules() if isinstance(module, Layer)]

    def blocks(self) -> list[nn.Module]:
        return [layer.attn for layer in self.layers()]

    @property
    def multiple(self) -> int:
        wanted = {getattr(layer.attn, "multiple", 1) * 2**layer.level for layer in self.layers()}
        return math.lcm(self.stride, *wanted)

    @property
    def config(self) -> dict[str, Any]:
        """The arguments with which `build` makes this model again, with the blocks it has now."""
        return self.built_with | {"attention": [attnzoo.spec(x) for x in self.blocks()]}

    def macs(self, height: int, width: int) -> int:
        """Multiply-accumulates for one input of this size."""
        counters = {id(layer.attn): _Counter(layer) for layer in self.layers()}
        skeleton = copy.deepcopy(self, dict(counters)).to("meta", torch.float32)
        image = torch.empty(1, self.in_channels, height, width, device="meta")
        backbone = attnzoo.macs(skeleton, image)
        return backbone + sum(counter.block_macs() for counter in counters.values())


class _Counter(nn.Module):
    """Takes a block's place to learn the size of its map."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.multiple = getattr(layer.attn, "multiple", 1)
        self.source = (layer.attn,)  # in a tuple, so that it doesn't move to the meta device

    def forward(self, x: Tensor) -> Tensor:
        self.height, self.width, self.dim = x.shape[1:]
        return x

    def block_macs(self) -> int:
        block: Any = self.source[0]
        if hasattr(block, "macs"):
            return block.macs(self.height, self.width)
        return traced_block_macs(block, self.dim, self.height, self.width)


def _pad_to_multiple(image: Tensor, multiple: int) -> Tensor:
    """By reflection, as SwinIR does; an image too small to reflect repeats its edge."""
    height, width = image.shape[2:]
    if multiple == 1 or not (
        torch.compiler.is_exporting() or height % multiple or width % multiple
    ):
        return image
    # By indices, so that an exported graph makes the choice for each size that it is given.
    rows, columns = (
        torch.arange((side + multiple - 1) // multiple * multiple, device=image.device)
        for side in (height, width)
    )
    reflects = (rows[-1] < 2 * height - 1) & (columns[-1] < 2 * width - 1)
    for axis, index in ((2, rows), (3, columns)):
        last = image.shape[axis] - 1
        source = torch.where(reflects, last - (index - last).abs(), index.clamp(max=last))
        image = image.index_select(axis, source)
    return image
