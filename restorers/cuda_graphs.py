"""CUDA graphs that change nothing: each is compared with an eager call before it takes over."""

import gc
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from restorers.host_state import HostState

EAGER_CALLS = 2  # with one shape in a row, before a graph is worth its capture
# A forward pass repeats itself. Gradients summed by atomics don't, and Adam turns the noise in a
# gradient near zero into a whole step.
_OUTPUT_TOLERANCE, _UPDATE_TOLERANCE = 1e-3, 0.1

Groups = Mapping[str, list[Tensor]]


class Cuda:
    """Every call that a graph makes to CUDA, so that all the rest can be tested without it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Torch's own capture stream lives on one GPU, and graphs that share a stream also share a
        # cuBLAS workspace, which the first to be reset frees. Torch has 32 streams to hand round.
        self._stream = torch.cuda.Stream(device)

    @staticmethod
    def holds(x: Tensor) -> bool:
        return x.is_cuda

    @staticmethod
    def capturing() -> bool:
        return torch.cuda.is_current_stream_capturing()

    def get_rng_state(self) -> Tensor:
        return torch.cuda.get_rng_state(self._device)

    def set_rng_state(self, state: Tensor) -> None:
        torch.cuda.set_rng_state(state, self._device)

    @contextmanager
    def warning_of_waits(self) -> Iterator[None]:
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

    def capture(self, call: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Runs the Python side of `call` alone. Returns its replay, and the tensor that fills."""
        graph = torch.cuda.CUDAGraph()
        gc.collect()  # a dead graph that was destroyed during the capture would spoil it
        with (
            torch.cuda.device(self._device),
            torch.cuda.stream(torch.cuda.current_stream()),  # a failed capture leaves its own
            # Other threads, such as a data loader's, may use the GPU meanwhile.
            torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
        ):
            output = call()
        return graph.replay, output


def capturing(x: Tensor) -> bool:
    """Whether work on `x` is being recorded into a graph."""
    return Cuda.holds(x) and Cuda.capturing()


class GraphStatus(NamedTuple):
    """How the latest call ran.

    Args:
        eager_reason: Why it had no graph, or None if it had one.
        replay_error: The relative error of the latest graph's first replay, if there was one.
    """

    eager_reason: str | None
    replay_error: float | None = None

    @property
    def mode(self) -> str:
        return "eager" if self.eager_reason else "graph"


class _Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]
    output: Tensor
    pure: bool  # it changes no tensor but its output, and draws no random number
    kept: list[Tensor]  # so that a replay never reads freed memory


class Graphed:
    """Calls a function of tensors, and replays it from a CUDA graph once their shapes repeat.

    Only the latest shapes keep a graph, so a stream of differing sizes pays for none. A function
    whose Python side varies, or whose first replay differs from an eager call, stays eager.

    Args:
        function: Takes tensors on one device, and returns one.
        modules: The modules that it runs, by name.
        updated: Gives any other tensors that it changes in place, in groups of one kind.
        may_draw: Whether a graph of it may draw from the device's generator.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        modules: Mapping[str, nn.Module] | None = None,
        updated: Callable[[], Groups] = dict,
        may_draw: bool = True,
    ) -> None:
        self._function, self._modules = function, modules or {}
        self._updated, self._may_draw = updated, may_draw
        self._cuda_on = cache(Cuda)
        self._error: float | None = None
        self.refusal: str | None = None
        """Why it will never have a graph. A caller may set this."""
        self.reset()

    def reset(self, reason: str = "too few calls in a row with one shape") -> None:
        """Frees the graph. Later calls may capture another."""
        self._shapes: list[Any] = []
        self._calls, self._reason = 0, reason
        self._graph: _Graph | None = None

    @property
    def status(self) -> GraphStatus:
        return GraphStatus(self.refusal or (None if self._graph else self._reason), self._error)

    def serves(self, x: Tensor) -> bool:
        """Whether calls with `x` can come to a graph."""
        if not Cuda.holds(x):
            self.reset("not on a GPU")
        return not self.refusal and Cuda.holds(x) and not Cuda.capturing()

    def replays_purely(self, *inputs: Tensor) -> bool:
        """Whether a call would only replay, and leave no trace if its result were dropped."""
        return self._graph is not None and self._graph.pure and _shapes(inputs) == self._shapes

    def __call__(self, *inputs: Tensor) -> Tensor:
        if not self.serves(inputs[0]):
            return self._function(*inputs)
        if _shapes(inputs) != self._shapes:
            self.reset()
            self._shapes = _shapes(inputs)
        self._calls += 1
        if self._calls <= EAGER_CALLS:
            return self._function(*inputs)
        if self._graph is None:
            return self._call_and_capture(inputs)
        for static, x in zip(self._graph.inputs, inputs, strict=True):
            static.copy_(x, non_blocking=True)
        self._graph.replay()
        return self._graph.output.clone()

    def _call_and_capture(self, inputs: tuple[Tensor, ...]) -> Tensor:
        """The eager call's result and effects are what stay, however the graph turns out."""
        device = inputs[0].device
        cuda = self._cuda_on(device)
        with torch.inference_mode(False):
            static = [x.detach().clone() for x in inputs]
        host = HostState(self._modules, device)
        groups = _grouped(host.tensors) | dict(self._updated())
        before = _Values(groups, cuda)
        # The eager call comes first: beside a graph's memory, it would need as much again.
        output, waited = _watching_for_waits(cuda, lambda: self._function(*inputs))
        after = _Values(groups, cuda)
        drew = not torch.equal(before.rng_state, after.rng_state)
        if changed := host.first_change(HostState(self._modules, device)):
            self.refusal = f"{changed} changes from call to call"
        elif waited:
            self.refusal = "it waits for the GPU"
        elif not isinstance(output, Tensor):
            self.refusal = "its result is not one tensor"
        elif drew and not self._may_draw:
            self.refusal = "it must draw the same random numbers twice"
        else:
            try:
                before.restore()
                replay, replayed = cuda.capture(lambda: self._function(*static))
                replay()
                updates = after.errors_since(before)
                self.refusal = self._mismatch(output, replayed, updates)
            except RuntimeError as error:
                self.refusal = f"the capture failed: {error}".splitlines()[0]
            finally:
                after.restore()
            if self.refusal:
                warnings.warn(f"running without a CUDA graph: {self.refusal}", stacklevel=3)
            else:
                kept = [x.detach() for x in host.tensors.values()]
                self._graph = _Graph(replay, static, replayed, not (drew or updates), kept)
        return output

    def _mismatch(self, output: Tensor, replayed: Tensor, updates: dict[str, float]) -> str | None:
        error = _norm(_wide(replayed) - _wide(output)) / (_norm(_wide(output)) or 1)
        self._error = max([error, *updates.values()])
        wrong = {"the result": error} if error > _OUTPUT_TOLERANCE else {}
        wrong |= {name: error for name, error in updates.items() if error > _UPDATE_TOLERANCE}
        for name, error in wrong.items():
            return f"its first replay had a relative error of {error:.1e} in {name}"
        return None


class _Values:
    """What some tensors and the device's generator hold now. The copies take no GPU memory."""

    def __init__(self, groups: Groups, cuda: Cuda) -> None:
        self._cuda, self.rng_state = cuda, cuda.get_rng_state()
        self._copies = {
            name: [(x.detach(), x.detach().to("cpu", copy=True)) for x in group]
            for name, group in groups.items()
        }

    def restore(self) -> None:
        self._cuda.set_rng_state(self.rng_state)
        for pairs in self._copies.values():
            for x, copy in pairs:
                if not _same(x, copy):  # one that nothing changes may not be writable
                    x.copy_(copy)

    def errors_since(self, start: "_Values") -> dict[str, float]:
        """How far each group that changed is from these values, relative to its change."""
        errors = {}
        for name, pairs in self._copies.items():
            norms = []
            for (x, wanted), (_, old) in zip(pairs, start._copies[name], strict=True):
                if not (_same(wanted, old) and _same(x, wanted)):
                    new, old = (_wide(each.to(x.device)) for each in (wanted, old))
                    norms.append([_norm(y) for y in (_wide(x) - new, new - old, new)])
            if norms:
                error, change, size = (math.hypot(*each) for each in zip(*norms, strict=True))
                errors[name] = error / (change + 1e-6 * size or 1)  # a tiny change is all rounding
        return errors


def _shapes(inputs: tuple[Tensor, ...]) -> list[Any]:
    return [(x.shape, x.dtype, x.device) for x in inputs]


def _grouped(tensors: Mapping[str, Tensor]) -> dict[str, list[Tensor]]:
    """Weights are compared together, since the gradient of one may be all noise."""
    groups: dict[str, list[Tensor]] = {}
    for name, x in tensors.items():
        groups.setdefault("the weights" if isinstance(x, nn.Parameter) else name, []).append(x)
    return groups


def _same(x: Tensor, copy: Tensor) -> bool:
    copy = copy.to(x.device)
    return torch.equal(x, copy) or torch.allclose(x, copy, rtol=0, atol=0, equal_nan=True)


def _wide(x: Tensor) -> Tensor:
    """In float64 and finite, so that a run that has diverged still agrees with itself."""
    return x.detach().to(torch.promote_types(x.dtype, torch.float64)).nan_to_num(1e30, 1e30, -1e30)


def _norm(x: Tensor) -> float:
    return torch.linalg.vector_norm(x).item()


def _watching_for_waits(cuda: Cuda, call: Callable[[], Tensor]) -> tuple[Tensor, bool]:
    """The result, and whether the host waited for the GPU, which would break a capture."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with cuda.warning_of_waits():
            output = call()
    waited = False
    for warning in caught:
        if "called a synchronizing CUDA operation" in str(warning.message):
            waited = True
        elif not str(warning.message).startswith("Synchronization debug mode"):
            warnings.warn_explicit(
                warning.message, warning.category, warning.filename, warning.lineno
            )
    return output, waited
