"""From what a user names to the module that is measured."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import attnzoo
from attnzoo.seeding import seeded
from attnzoo.testing import perturb
from restorers.configs.fields import Names, Source
from restorers.diagnostics.ntk import Fresh
from restorers.models import Restorer, build
from restorers.models.limits import within_limits
from restorers.models.opening import Kind, kind_of, open_model
from restorers.user_blocks import options_with_blocks_loaded, with_blocks_loaded

BLOCK_DIM = 32
STRENGTH = 2  # of random weights: each linear layer then keeps about the scale of its input


class BlockOnImages(nn.Module):
    """A block behind random features of each pixel's colour, which have every symmetry."""

    in_channels = 3

    def __init__(self, block: nn.Module, dim: int) -> None:
        super().__init__()
        self.block, self.frequencies = block, nn.Linear(3, dim)
        nn.init.normal_(self.frequencies.weight, std=4)
        self.frequencies.to(next(block.parameters(), self.frequencies.weight))

    def forward(self, image: Tensor) -> Tensor:
        features = self.frequencies(image.permute(0, 2, 3, 1)).sin()
        return self.block(features).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class Subject:
    """Blocks and presets get random weights: a branch that starts at zero hides its errors."""

    net: nn.Module
    kind: Kind
    fresh: Fresh | None = None


@torch.inference_mode(False)
def open_subject(model: nn.Module | Source, blocks: Names = None, **options: Any) -> Subject:
    kind = kind_of(model)
    if kind == "block":
        return _block(with_blocks_loaded(model), **options)
    if kind == "preset":
        with seeded(0):
            net: Any = perturb(build(str(model), **options_with_blocks_loaded(options)))
    else:
        net = open_model(model, blocks=blocks, default_scale=1, **options).net
    if isinstance(net, attnzoo.Attention):
        with seeded(0):
            return Subject(BlockOnImages(net, net.dim), "block")
    ours = isinstance(net, Restorer) and "preset" in net.config
    return Subject(net, kind, (lambda seed: build(**net.config)) if ours else None)


def _block(name: str, /, dim: int = BLOCK_DIM, **options: Any) -> Subject:
    with seeded(0):
        block = within_limits(lambda: attnzoo.build(name, dim, **options))
    # Seeded anew, so that all blocks see the same features.
    with seeded(1):
        net = BlockOnImages(block, dim)
        perturb(block, STRENGTH)
    return Subject(net, "block")
