"""Activation checkpointing: a layer keeps only its input, and runs again in the backward pass."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from restorers.models.layers import Layer


class Recomputation:
    """Changes the layers of `net` in place. Weights and their names stay as they are."""

    def __init__(self, net: nn.Module) -> None:
        self.random = True
        """Whether the second pass must draw the first one's random numbers again."""
        for layer in net.modules():
            if isinstance(layer, Layer):
                layer.checkpoint = self._run

    def _run(self, forward: Callable[..., Any], *inputs: Any) -> Any:
        return checkpoint(forward, *inputs, use_reentrant=False, preserve_rng_state=self.random)
