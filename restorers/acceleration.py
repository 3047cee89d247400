"""Mixed precision and CUDA graphs: what a GPU needs beyond the kernels."""

import copy
import gc
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from attnzoo.ops.dispatch import forced_backend
from attnzoo.ops.linear import has_hooks

Model = TypeVar("Model", bound=nn.Module)

EAGER_CALLS = 2  # with one shape in a row, before a graph is worth its capture
_SETTINGS = {bool, int, float, str}
_WAITED = "called a synchronizing CUDA operation"


def mixed_precision(device: torch.device | str) -> AbstractContextManager[Any]:
    """bfloat16 autocast on a GPU that has it; anywhere else, nothing."""
    if torch.device(device).type != "cuda" or torch.cuda.get_device_properties(device).major < 8:
        return nullcontext()
    # Cached casts would outlive a graph's capture, and go stale.
    return torch.autocast("cuda", torch.bfloat16, cache_enabled=False)


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


def _shapes(inputs: tuple[Tensor, ...]) -> list[Any]:
    return [(x.shape, x.dtype, x.device) for x in inputs]


class Graphed:
    """Calls a function of tensors, and replays it from a CUDA graph once their shapes repeat.

    Only the latest shapes keep a graph, so a stream of differing sizes pays for none. A function
    that can't be captured goes on running eagerly.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function
        self.capturable = True
        # Torch's own capture stream lives on one GPU, and graphs that share a stream also share a
        # cuBLAS workspace, which the first to be reset frees. Torch has 32 streams to hand round.
        self._stream_on = cache(torch.cuda.Stream)
        self.reset()

    def reset(self) -> None:
        self._shapes: list[Any] = []
        self._calls = 0
        self._capture: _Capture | None = None

    @property
    def mode(self) -> str:
        return "graph" if self._capture else "eager"

    def replays(self, *inputs: Tensor) -> bool:
        """Whether a call with these inputs would only replay."""
        ready = self._capture is not None and _shapes(inputs) == self._shapes
        return ready and not torch.cuda.is_current_stream_capturing()

    def __call__(self, *inputs: Tensor) -> Tensor:
        if not (self.capturable and inputs[0].is_cuda) or torch.cuda.is_current_stream_capturing():
            return self.function(*inputs)
        if _shapes(inputs) != self._shapes:
            self.reset()
            self._shapes = _shapes(inputs)
        self._calls += 1
        with torch.cuda.device(inputs[0].device):
            if self._calls <= EAGER_CALLS:
                return self._warm_up(inputs)
            self._capture = self._capture or self._record(inputs)
            if self._capture is None:
                return self.function(*inputs)
            for static, x in zip(self._capture.inputs, inputs, strict=True):
                static.copy_(x, non_blocking=True)
            self._capture.graph.replay()
            return self._capture.output.clone()

    def _warm_up(self, inputs: tuple[Tensor, ...]) -> Tensor:
        """Runs eagerly. The last such call looks for host waits, which would break a capture."""
        if self._calls < EAGER_CALLS:
            return self.function(*inputs)
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = self.function(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(before)
        self.capturable = isinstance(output, Tensor)  # a replay returns one tensor
        for warning in caught:
            if _WAITED in str(warning.message):
                self.capturable = False
            elif not str(warning.message).startswith("Synchronization debug mode"):
                warnings.warn_explicit(
                    warning.message, warning.category, warning.filename, warning.lineno
                )
        return output

    def _record(self, inputs: tuple[Tensor, ...]) -> _Capture | None:
        with torch.inference_mode(False):
            static = [x.clone() for x in inputs]
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        own_stream = self._stream_on(inputs[0].device)
        gc.collect()  # a dead graph that was destroyed during the capture would spoil it
        try:
            # Other threads, such as a data loader's, may use the GPU meanwhile.
            with torch.cuda.graph(graph, stream=own_stream, capture_error_mode="thread_local"):
                output = self.function(*static)
        except RuntimeError as error:
            torch.cuda.set_stream(stream)  # a failed capture leaves its own stream current
            warnings.warn(f"running without a CUDA graph: {error}", stacklevel=3)
            self.capturable = False
            return None
        return _Capture(graph, static, output)


def _is_setting(value: Any) -> bool:
    return type(value) in _SETTINGS or (type(value) is tuple and all(map(_is_setting, value)))


class _OptimizedForward:
    """Takes the place of one model's `forward`."""

    def __init__(self, net: nn.Module) -> None:
        self.net = net
        self.graphed = Graphed(self._mixed)
        self._state: list[Any] = []
        self._kept: list[Tensor] = []  # so that a replay never reads freed memory

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.net,)  # a copy of the model captures its own graph

    def _mixed(self, image: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        with mixed_precision(image.device):
            return type(self.net).forward(self.net, image, *args, **kwargs)

    def __call__(self, image: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        inferring = image.is_cuda and not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        if args or kwargs or not inferring:
            return self._mixed(image, *args, **kwargs)
        # Checking the model takes a millisecond, so the replay starts first and may be discarded.
        early = self.graphed(image) if self.graphed.replays(image) else None
        modules = list(self.net.modules())
        if any(map(has_hooks, modules[1:])):
            self.graphed.reset()
            return self._mixed(image)
        tensors = [
            x
            for module in modules
            for x in (*module._parameters.values(), *module._buffers.values())
            if x is not None
        ]
        # A graph sees new values in a weight, but not a new weight, layer or setting.
        settings = [x for module in modules for x in vars(module).values() if _is_setting(x)]
        state = [modules, [x.data_ptr() for x in tensors], settings, forced_backend()]
        if state != self._state:
            self._state, self._kept = state, [x.detach() for x in tensors]
            self.graphed.reset()
        elif early is not None:
            return early
        return self.graphed(image)


def optimize(net: Model) -> Model:
    """Makes `net` run in bfloat16 on a GPU, and from a CUDA graph when no gradient is needed.

    It changes `net` in place and returns it. Weights and their names stay as they are.
    """
    net.forward = _OptimizedForward(net)  # type: ignore[method-assign]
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


def mode(net: nn.Module) -> str:
    """How the latest call of `net` without gradients ran: "graph" or "eager"."""
    return net.forward.graphed.mode if isinstance(net.forward, _OptimizedForward) else "eager"
