"""What `accelerate` and `swap` need to know about one family of hosts."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


@dataclass
class HostAttention:
    """One layer's attention, in the terms of our blocks."""

    dim: int
    num_heads: int | None
    kind: str
    """The name of the block that is most like it."""
    weights: dict[str, Tensor]
    """By their names in that block, such as `qkv.weight`. NaN marks a gap in the `bias` table."""
    options: dict[str, Any] = field(default_factory=dict)
    """The options that make that block compute the same."""
    scale: float | None = None
    """What multiplies the logits, where the host may have changed it."""
    inexact: str = ""
    """Why no options do. Without a fast path, a swap to `kind` then leaves the layer alone."""
    lost: list[str] = field(default_factory=list)
    """The parts that no block has a place for."""
    keep: str = ""
    """Why the layer is never swapped."""
    also: list["HostAttention"] = field(default_factory=list)
    """The same attention in the terms of other blocks, each for a swap to its own `kind`."""
    loosely: str = ""
    """Another block's name, which means `kind` in a swap that gives no options."""


class Declined(Exception):
    """A fast path can't stand for its layer, whose own code runs instead. It says why."""


class FastPath(ABC):
    """A faster way to the result of one kind of layer."""

    without_forward = "its adapter has no fast path"
    """What `accelerate` reports of the layer, if this class has no `forward`."""
    method = "forward"
    """What `forward` stands for. Another method must use none of the layer's modules."""
    exact_class = False
    """Whether it matches one of torch's own classes, and keeps its layout, so needs no trial."""
    feeds_its_like = False
    """Whether a layer of the same class takes the result, which then need not be contiguous."""

    def __init__(self, name: str, layer: Any) -> None:
        self.name, self.layer = name, layer

    @staticmethod
    @abstractmethod
    def matches(layer: Any) -> bool:
        """Whether this module is of that kind. It is asked of all."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What the layer returns for these arguments."""
        raise NotImplementedError

    def sample(self) -> tuple[Any, ...]:
        """Random arguments for `forward`: small, but with more than one window.

        It is asked of a copy of the layer.
        """
        raise NotImplementedError

    @classmethod
    def has_forward(cls) -> bool:
        return cls.forward is not FastPath.forward

    def from_block(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The weights of a block that equals the layer's `attn`, as that names and shapes them."""
        return {}


class Adapter(FastPath):
    """Swaps one layer of a host. Only `install` may change it, and `install` must not fail.

    With a `forward`, it also accelerates the layer, and an exact swap then installs no block.
    """

    looks_for = ""
    """The structure that `matches` accepts, in words, for the error when nothing does."""

    @abstractmethod
    def read(self) -> HostAttention:
        """The layer's attention as it is now."""

    @abstractmethod
    def install(self, block: nn.Module, exact: bool) -> None:
        """Puts `block` in. With `exact` it stands for the host's own attention, unchanged."""

    def place(self) -> Mapping[str, Any]:
        """What the block is offered besides the heads and the layer's index among its siblings."""
        return {"level": 0}

    def prepare(self, block: nn.Module) -> None:
        """Adjusts the new block before weights are copied into it."""


def has(module: Any, *names: str) -> bool:
    return all(hasattr(module, name) for name in names)


def holds(module: Any, kind: type[nn.Module], *names: str) -> bool:
    return all(isinstance(getattr(module, name, None), kind) for name in names)


def noise(*shape: int) -> Tensor:
    """An input for `sample`, near enough to zero for a norm's epsilon to show."""
    return torch.randn(shape) * 0.3


def weights_of(**modules: nn.Module) -> dict[str, Tensor]:
    """Each module's weight and bias, under the keyword's name."""
    return {
        f"{name}.{part}": getattr(module, part)
        for name, module in modules.items()
        for part in ("weight", "bias")
        if getattr(module, part) is not None
    }


def other_parts(attention: nn.Module, *known: str) -> list[str]:
    """The parts with parameters, besides the `known` ones, and any dropout of attention weights."""
    parts = []
    for name in dict(attention.named_parameters()):
        part, _, inner = name.partition(".")
        if part not in known:
            parts.append(part)
        elif inner not in ("weight", "bias") and isinstance(
            getattr(attention, part), nn.Linear | nn.Conv2d
        ):
            parts.append(name)  # added to a projection, as LoRA's factors are
    dropout = ["attn_drop"] if getattr(getattr(attention, "attn_drop", None), "p", 0) else []
    return [*dict.fromkeys(parts), *dropout]


def add_biases(block: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Gives the block's layers the biases that `weights` has and they lack."""
    for name, part in block.named_children():
        if f"{name}.bias" in weights and getattr(part, "bias", False) is None:
            part.bias = nn.Parameter(torch.zeros(weights[f"{name}.bias"].shape))
