"""The parts that restorers share. Maps are (B, H, W, C)."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import attnzoo
from attnzoo import fusion
from attnzoo.blocks.base import positive, probability
from attnzoo.blocks.qkv import swin_linear
from attnzoo.ops.norm import BiasFreeNorm
from attnzoo.registry import Spec

from .initialising import seeded_block


class MLP(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = swin_linear(dim, hidden), swin_linear(hidden, dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))


class GatedFeedForward(nn.Module):
    """Restormer's GDFN: half of the hidden channels gate the rest."""

    def __init__(self, dim: int, hidden: int, bias: bool = True) -> None:
        super().__init__()
        self.fc1 = nn.Linear(dim, 2 * hidden, bias=bias)
        self.depthwise = nn.Conv2d(
            2 * hidden, 2 * hidden, 3, padding=1, groups=2 * hidden, bias=bias
        )
        self.fc2 = nn.Linear(hidden, dim, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.depthwise(self.fc1(x).permute(0, 3, 1, 2)).chunk(2, 1)
        return self.fc2((F.gelu(gate) * value).permute(0, 2, 3, 1))


fusion.register(MLP.forward, lambda mlp, x, norm: fusion.mlp(x, norm, mlp.fc1, mlp.fc2))
fusion.register(
    GatedFeedForward.forward,
    lambda mlp, x, norm: fusion.gated_mlp(x, norm, mlp.fc1, mlp.depthwise, mlp.fc2),
)


class Layer(nn.Module):
    """A pre-norm transformer layer. `place` is what the host offers the attention block."""

    checkpoint: Callable[..., Tensor] | None = None
    """If set, it is given the layer's function and input to call."""

    drop_path = 0.0
    """In training, the chance that an image skips the attention, and again the feed-forward."""

    def __init__(
        self,
        dim: int,
        attention: Spec,
        feed_forward: nn.Module,
        norm: Callable[[int], nn.Module] = nn.LayerNorm,
        **place: Any,
    ) -> None:
        super().__init__()
        self.dim = dim
        self.level: int = place.get("level", 0)
        self.norm1 = norm(dim)
        # The block draws from its own stream, so its kind doesn't change any other weight.
        seed = int(torch.randint(2**62, (), device="cpu"))
        self.attn = seeded_block(attention, dim, seed, **place)
        self.norm2 = norm(dim)
        self.feed_forward = feed_forward

    def forward(self, x: Tensor) -> Tensor:
        return self.checkpoint(self._residuals, x) if self.checkpoint else self._residuals(x)

    def _residuals(self, x: Tensor) -> Tensor:
        x = self._residual(x, self.norm1, self.attn)
        return self._residual(x, self.norm2, self.feed_forward)

    def _residual(self, x: Tensor, norm: nn.Module, branch: nn.Module) -> Tensor:
        y = fusion.residual(x, norm, branch, self.dim) if fusion.fusing() else x + branch(norm(x))
        if not (self.drop_path and self.training):
            return y
        # timm's DropPath, from the sum, since a fusion never holds the branch by itself.
        keep = 1 - self.drop_path
        weight = y.new_empty(x.shape[0], 1, 1, 1).bernoulli_(keep) / keep
        return torch.lerp(x.to(y.dtype), y, weight)


def ramp_drop_path(layers: list[Layer], drop_path: float) -> None:
    """Stochastic depth, whose rate rises evenly from 0 in the first layer to this in the last."""
    probability("drop_path", drop_path)
    for index, layer in enumerate(layers):
        layer.drop_path = drop_path * index / max(len(layers) - 1, 1)


def each_layer(attention: Spec | Iterable[Spec], levels: list[int]) -> list[Spec]:
    """A block for each layer, at these `levels`, from one for all or a list by layer or level.

    Any shorter list repeats.
    """
    count, level_count = len(levels), max(levels, default=0) + 1
    if isinstance(attention, str) or hasattr(attention, "keys"):
        return [attention] * count  # type: ignore[list-item]
    if not isinstance(attention, Iterable):
        raise ValueError(f"attention takes the name of a registered block, not {attention!r}")
    blocks = list(attention)
    if len(blocks) == count:
        return blocks
    if len(blocks) == level_count > 1:
        return [blocks[level] for level in levels]
    if blocks and count % len(blocks) == 0:
        return list(_in_turn(blocks * (count // len(blocks))))
    where = f" on {level_count} levels" if level_count > 1 else ""
    raise ValueError(
        f"attention lists {len(blocks)} blocks, but there are {count} layers{where}: "
        "a shorter list must repeat a whole number of times"
    )


def _in_turn(blocks: list[Spec]) -> Iterator[Spec]:
    """Each counts only the layers of its kind, or windows in every second one would never shift."""
    for place, block in enumerate(blocks):
        spec = {"name": block} if isinstance(block, str) else block
        counts = "name" in spec and "layer_index" in attnzoo.info(spec["name"]).options
        yield {"layer_index": blocks[:place].count(block), **spec} if counts else block


def norm_type(bias: bool) -> Callable[[int], nn.Module]:
    return nn.LayerNorm if bias else BiasFreeNorm


def hidden_width(dim: int, mlp_ratio: float) -> int:
    if not isinstance(mlp_ratio, int | float):
        raise ValueError(f"mlp_ratio must be a number, not {mlp_ratio!r}")
    return positive("dim times mlp_ratio", int(dim * mlp_ratio))


def conv3x3(inputs: int, outputs: int, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias)
