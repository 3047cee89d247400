"""How large a model may be. One that is larger is refused before its weights are allocated."""

import math
import warnings
from collections.abc import Callable
from copy import deepcopy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import attnzoo

Model = TypeVar("Model")

MAX_WEIGHTS = 10**9
MAX_TENSORS = 30_000
MAX_LAYERS = 1000
MAX_SCALE = 64
MAX_CHANNELS = 4096

_SHAPED = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)
_BROADCASTING = ("add", "sub", "mul", "div")  # as in a window's index and mask
_SMALL = 2**16  # a constructor may read the values of a tensor up to this size


class TooLarge(ValueError):
    pass


def within_limits(
    build: Callable[[], Model],
    stored: int | None = None,
    same_size: Callable[[], object] | None = None,
) -> Model:
    """Calls `build`, after a trial in which weights have shapes but no memory.

    Args:
        build: Makes the model.
        stored: How many numbers are in the file that describes it, and so about all it can need.
        same_size: What to try in its place.
    """
    try:
        with torch.random.fork_rng(devices=[]), _Budget(stored, trial=True):
            (same_size or build)()
    except Exception as error:
        if isinstance(error, TooLarge) or isinstance(error.__cause__, TooLarge):  # as from `swap`
            raise
        # A constructor that reads its weights, or an error that will come again.
        with _Budget(stored, trial=False):
            return build()
    return build()


def swap_within_limits(model: nn.Module, /, **spec: Any) -> attnzoo.SwapReport:
    """`attnzoo.swap`, unless the model and its new blocks together are too large."""

    def on_shapes() -> None:
        shapes = {id(x): nn.Parameter(torch.empty(x.shape)) for x in model.parameters()}
        with warnings.catch_warnings(action="ignore"):  # they will come again
            attnzoo.swap(deepcopy(model, shapes).to("meta"), **spec)

    return within_limits(lambda: attnzoo.swap(model, **spec), same_size=on_shapes)


class _Budget(TorchFunctionMode):
    """Counts each new tensor before it is made. Like any such mode, it binds only this thread."""

    def __init__(self, stored: int | None, trial: bool) -> None:
        super().__init__()
        self.stored, self.trial = stored, trial
        self.weights = self.tensors = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        first = args[0] if args else kwargs.get("tensor", kwargs.get("size"))
        if func in _SHAPED:
            count = self._spend(first if isinstance(first, tuple | list) else args)
            if self.trial and (func is torch.empty or count > _SMALL):
                kwargs = kwargs | {"device": "meta"}
        elif name in _BROADCASTING and len(args) == 2 and all(isinstance(x, Tensor) for x in args):
            shape = torch.broadcast_tensors(*args)[0].shape
            grows = shape.numel() > max(x.numel() for x in args)
            if grows and self._spend(shape) > _SMALL and self.trial:
                return torch.empty(shape, dtype=torch.result_type(*args), device="meta")
        elif name.endswith("_") and not name.endswith("__") and getattr(first, "is_meta", False):
            return first  # an initialiser, whose meta version takes a second to import
        return func(*args, **kwargs)

    def _spend(self, shape: Any) -> int:
        count = math.prod(shape)
        self.weights += max(count, 0)
        self.tensors += 1
        # Tied weights, masks and replaced attention layers are built, but not stored.
        if self.stored is not None and self.weights > 10 * self.stored + 10**8:
            raise TooLarge(f"it describes a model far larger than its {self.stored:,} weights")
        if self.weights > MAX_WEIGHTS:
            raise TooLarge(f"the model has more than the limit of {MAX_WEIGHTS:,} weights")
        if self.tensors > MAX_TENSORS:
            raise TooLarge(f"the model has more than the limit of {MAX_TENSORS:,} tensors")
        return count
