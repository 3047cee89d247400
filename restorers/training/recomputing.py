"""Gradient checkpointing: a layer keeps only its input, and runs again in the backward pass."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from restorers.cuda_graphs import capturing
from restorers.models.layers import Layer
from restorers.models.spandrel_model import SpandrelModel


def recompute_layers(net: nn.Module) -> None:
    """Changes the layers of `net` in place. Weights and their names stay as they are."""
    for layer in net.modules():
        if isinstance(layer, Layer):
            layer.checkpoint = _checkpoint
    if isinstance(net, SpandrelModel):
        for part in _repeated(net.model):
            part.forward = partial(_checkpoint, part.forward)


def _repeated(module: nn.Module) -> Iterator[Any]:
    """In another author's model, the outermost parts of one kind that stand in a list."""
    listed = isinstance(module, nn.ModuleList | nn.Sequential)
    kinds = Counter(type(part).__name__ for part in module.children())
    for part in module.children():
        is_group = bool(part._modules) and not isinstance(part, nn.ModuleList)
        if listed and is_group and kinds[type(part).__name__] > 1:
            yield part
        else:
            yield from _repeated(part)


def _checkpoint(forward: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    # A graph can't rewind a generator, so only a step that draws nothing may be captured.
    rewinds = not (isinstance(x, Tensor) and capturing(x))
    return checkpoint(forward, x, *args, use_reentrant=False, preserve_rng_state=rewinds, **kwargs)
