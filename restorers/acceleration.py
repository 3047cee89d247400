"""`optimize`: mixed precision and a CUDA graph, which a GPU needs beyond the kernels."""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from attnzoo.dispatch import forced_backend
from attnzoo.fusion import has_hooks
from restorers.cuda_graphs import Graphed, GraphStatus

Model = TypeVar("Model", bound=nn.Module)

_SETTINGS = {bool, int, float, str}


def auto_precision(device: torch.device | str) -> str:
    """bfloat16 on a GPU that has it, and float32 anywhere else."""
    on_gpu = torch.device(device).type == "cuda"
    has_it = on_gpu and torch.cuda.get_device_properties(device).major >= 8
    return "bfloat16" if has_it else "float32"


def mixed_precision(device: torch.device | str) -> AbstractContextManager[Any]:
    """bfloat16 autocast on a GPU that has it; anywhere else, nothing."""
    if auto_precision(device) == "float32":
        return nullcontext()
    # Cached casts would outlive a graph's capture, and go stale.
    return torch.autocast("cuda", torch.bfloat16, cache_enabled=False)


def _is_setting(value: Any) -> bool:
    return type(value) in _SETTINGS or (type(value) is tuple and all(map(_is_setting, value)))


class _OptimizedForward:
    """Takes the place of one model's `forward`."""

    def __init__(self, net: nn.Module, cuda_graphs: bool = True) -> None:
        self.net, self._cuda_graphs = net, cuda_graphs
        self.graphed = Graphed(self._mixed, {"model": net})
        self.graphed.refusal = None if cuda_graphs else "cuda_graphs is off"
        self._layout: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.net, self._cuda_graphs)  # a copy captures its own graph

    def _mixed(self, image: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        with mixed_precision(image.device):
            return type(self.net).forward(self.net, image, *args, **kwargs)

    def __call__(self, image: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        inferring = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        if args or kwargs or not (inferring and self.graphed.serves(image)):
            return self._mixed(image, *args, **kwargs)
        # Checking the model takes a millisecond, so the replay starts first and may be discarded.
        early = self.graphed(image) if self.graphed.replays_purely(image) else None
        modules = list(self.net.modules())
        if any(map(has_hooks, modules[1:])):
            self.graphed.reset("a layer has hooks")
            return self._mixed(image)
        if _layout(modules) != self._layout:
            self.graphed.reset()
        elif early is not None:
            return early
        restored = self.graphed(image)
        self._layout = _layout(modules)  # what a call itself changes is for `Graphed` to find
        return restored


def _layout(modules: list[nn.Module]) -> list[Any]:
    """A graph sees new values in a weight, but not a new weight, layer or setting."""
    addresses = [
        x.data_ptr()
        for module in modules
        for x in (*module._parameters.values(), *module._buffers.values())
        if x is not None
    ]
    settings = [x for module in modules for x in vars(module).values() if _is_setting(x)]
    return [modules, addresses, settings, forced_backend()]


def optimize(net: Model, *, cuda_graphs: bool = True) -> Model:
    """Makes `net` run in bfloat16 on a GPU, and from a CUDA graph when no gradient is needed.

    Args:
        net: It is changed in place and returned. Weights and their names stay as they are.
        cuda_graphs: If false, every call runs eagerly.
    """
    net.forward = _OptimizedForward(net, cuda_graphs)  # type: ignore[method-assign]
    return net


def uncompiled(net: Any) -> Any:
    """What `torch.compile` wraps, or else `net` itself."""
    return getattr(net, "_orig_mod", net)


def unoptimized(net: Model) -> Model:
    """`net` as it was before `optimize`. The two share their layers, weights and hooks."""
    if isinstance(net.forward, _OptimizedForward):
        net = copy.copy(net)
        del net.forward
    return net


def release(net: nn.Module) -> None:
    """Frees an optimised model's graph, whose memory would otherwise wait for the collector."""
    if isinstance(net.forward, _OptimizedForward):
        net.forward.graphed.reset()


def graph_status(net: nn.Module) -> GraphStatus:
    """Why the latest call of `net` without gradients had no graph, and its graph's error."""
    if isinstance(net.forward, _OptimizedForward):
        return net.forward.graphed.status
    return GraphStatus("not optimised")


def mode(net: nn.Module) -> str:
    """How the latest call of `net` without gradients ran: "graph" or "eager"."""
    return graph_status(net).mode
