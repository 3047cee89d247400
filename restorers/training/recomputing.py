"""Gradient checkpointing: a layer keeps only its input, and runs again in the backward pass."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from restorers.cuda_graphs import capturing
from restorers.models.layers import Layer


def recompute_layers(net: nn.Module) -> None:
    """Changes the layers of `net` in place. Weights and their names stay as they are."""
    for layer in net.modules():
        if isinstance(layer, Layer):
            layer.checkpoint = _checkpoint


def _checkpoint(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    # A graph can't rewind a generator, so only a step that draws nothing may be captured.
    return checkpoint(forward, x, use_reentrant=False, preserve_rng_state=not capturing(x))
