"""SwinIR's backbone with its weights tied, so that it commutes with all eight turns and flips.

Every eight adjacent channels hold one feature in each orientation. A turn of the image turns the
maps and permutes those channels, and a weight that this leaves unchanged commutes with it.
"""

import math
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

import attnzoo
from attnzoo.ops.orientations import D4

from .layers import Layer
from .swinir import ClassicalUpsampler, DirectUpsampler, SwinIR
from .tying import is_tied, jointly, tie, untied

SYMMETRIC_BLOCKS: dict[str, dict[str, Any]] = {
    "sliding": {},
    "global": {"position": "none"},
    "downsampled": {"pool": "avg"},
    "tea": {"adaptive": False, "pool": "avg"},
    "channel": {},
}
"""The blocks that tying makes equivariant, with the options that they need for it."""


class EquivariantLayer(Layer):
    """Ties any block that it is given, or refuses it."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "attn":
            self.check_attention(value)
            if not is_tied(value):
                tie(value, _block_actions(value))
        super().__setattr__(name, value)

    def check_attention(self, block: nn.Module) -> None:
        name = next((x for x in attnzoo.names() if attnzoo.info(x).cls is type(block)), None)
        needed = SYMMETRIC_BLOCKS.get(name or "")
        if needed is None or any(getattr(block, key) != needed[key] for key in needed):
            choices = (
                each + ":" * bool(options) + ",".join(f"{k}={v}" for k, v in options.items())
                for each, options in SYMMETRIC_BLOCKS.items()
            )
            raise ValueError(
                f"{name or type(block).__name__}{' with these options' * bool(needed)} would break "
                f"the symmetry of the equivariant restorer, which takes {'; '.join(choices)}"
            )
        if attnzoo.spec(block)["qk_norm"]:
            raise ValueError("qk_norm would break the symmetry of the equivariant restorer")

    def dense_attention(self) -> nn.Module:
        return untied(self.attn)


class Equivariant(SwinIR):
    """Takes SwinIR's options. It does the same arithmetic, with about an eighth of the weights."""

    layer_type = EquivariantLayer

    @wraps(SwinIR.__init__)  # type: ignore[misc]  # `build` reads the options from the signature
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        blocks = {part for layer in self.layers() for part in layer.attn.modules()}
        actions: dict[str, list[Tensor]] = {}
        for name, part in self.named_modules():
            if part not in blocks and isinstance(part, nn.Linear | nn.Conv2d | nn.LayerNorm):
                actions |= _layer_actions(name, part, *self._ends(name, part))
        tie(self, actions)

    def _ends(self, name: str, part: Any) -> tuple[Tensor, Tensor | None]:
        """The actions on a layer's outputs and inputs. An image's colours stay where they are."""
        upsampler, (outputs, *rest) = self.upsampler, part.weight.shape
        factor = 1
        if isinstance(upsampler, DirectUpsampler) and part is upsampler.last:
            factor = self.scale
        elif isinstance(upsampler, ClassicalUpsampler) and part in upsampler.stages:
            factor = upsampler.factors[0]
        channels = outputs // factor**2
        after = _fixed(channels) if part is upsampler.last else _regular(channels, name)
        before = None
        if rest:
            own = part is self.first or getattr(part, "groups", 1) > 1
            before = _fixed(rest[0]) if own else _regular(rest[0], name)
        return jointly(after, D4.cells(factor)), before

    def restore(self, image: Tensor) -> Tensor:
        return SwinIR.restore(untied(self), image)


def _fixed(count: int) -> Tensor:
    return torch.arange(count, device="cpu").expand(len(D4), count)


def _regular(channels: int, name: str) -> Tensor:
    if channels % len(D4):
        raise ValueError(
            "the equivariant restorer has a channel for each of 8 orientations, so its widths are "
            f"multiples of 8, but {name} is {channels}" + " wide" * (name != "dim")
        )
    return jointly(_fixed(channels // len(D4)), D4.products())


def _layer_actions(
    name: str, layer: Any, outputs: Tensor, inputs: Tensor | None
) -> dict[str, list[Tensor]]:
    kernel = [D4.cells(layer.kernel_size[0])] if isinstance(layer, nn.Conv2d) else []
    actions = {f"{name}.weight": [outputs] if inputs is None else [outputs, inputs, *kernel]}
    return actions | ({} if layer.bias is None else {f"{name}.bias": [outputs]})


def _block_actions(block: Any) -> dict[str, list[Tensor]]:
    """The group must take heads to heads, so a head holds one orientation, or a coset of them.

    With 4 heads, each has an orientation and its mirror image, whose sum q·k a flip leaves alone.
    """
    stream, count = _regular(block.dim, "dim"), block.num_heads
    # A count such as 6 is 3 sets of 2 heads, among which the features are shared out.
    sets = count // math.gcd(count, len(D4)) if count % len(D4) else 1
    channels = jointly(_fixed(sets), D4.products(), _fixed(block.dim // len(D4) // sets))
    size = block.dim // count
    heads, qkv = channels[:, ::size] // size, jointly(_fixed(3), channels)
    actions = _layer_actions("qkv", block.qkv, qkv, stream)
    actions |= _layer_actions("proj", block.proj, stream, channels)
    if getattr(block, "bias", None) is not None:
        actions["bias"] = [heads, D4.cells(block.bias.shape[-1])]
    if hasattr(block, "temperature"):
        actions["temperature"] = [heads]
        actions |= _layer_actions("depthwise", block.depthwise, qkv, _fixed(1))
    return actions
