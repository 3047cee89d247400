"""What a thread has asked of dispatch. No setting reaches another thread."""

import inspect
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from ..suggest import unknown
from .registry import BACKENDS, Kernel

FASTEST_FIRST: dict[str, tuple[str, ...]] = {
    "cuda": ("triton", "portable"),
    "cpu": ("cpu", "portable"),
}
if _preferred := os.environ.get("ATTNZOO_BACKENDS", "").lower().replace(",", " ").split():
    FASTEST_FIRST = dict.fromkeys(FASTEST_FIRST, tuple(dict.fromkeys([*_preferred, "portable"])))


class Choice(NamedTuple):
    """Who ran one call of an operator. "torch" is its definition, run as it stands."""

    operator: str
    backend: str
    declined: dict[str, str]
    """The backends that were asked first, each with its reason."""


class _Settings(threading.local):
    def __init__(self) -> None:
        self.forced: str | None = None
        self.used: set[str] | None = None
        self.choices: list[Choice] | None = None
        self.macs: list[int] | None = None
        self.kernels: Mapping[str, Kernel] | None = None


current = _Settings()


@contextmanager
def _setting(name: str, value: Any) -> Iterator[Any]:
    before = getattr(current, name)
    setattr(current, name, value)
    try:
        yield value
    finally:
        setattr(current, name, before)


def use_backend(name: str) -> AbstractContextManager[str]:
    """Runs this thread's attention on one backend. A call that it can't run is an error.

    Args:
        name: One of the keys of `backend_status`.
    """
    if name.lower() not in BACKENDS:
        raise unknown("backend", name, BACKENDS)
    return _forcing(name.lower())


@contextmanager
def _forcing(name: str) -> Iterator[str]:
    keep_for_recomputation()  # a checkpoint around this block gets the setting from outside it
    # On a GPU, autograd would run the backward pass in a thread of its own, without the setting.
    traced = torch.compiler.is_dynamo_compiling()
    one_thread = nullcontext() if traced else torch.autograd.set_multithreading_enabled(False)
    with one_thread, _setting("forced", name):
        yield name


def keep_for_recomputation() -> None:
    """Makes a gradient checkpoint around this call recompute it with the present backend.

    Torch restores autocast and the generators for that pass, but takes more only from whoever
    calls `checkpoint`. So this finds its record of the region, behind its saved-tensor hook.
    """
    if torch.compiler.is_dynamo_compiling() or not torch.is_grad_enabled():
        return
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if not (hooks and inspect.isfunction(hooks[0])):
        return
    cells = dict(zip(hooks[0].__code__.co_freevars, hooks[0].__closure__ or (), strict=True))
    region: Any = cells["frame"].cell_contents if "frame" in cells else None
    if hasattr(region, "recompute_fn") and not hasattr(region, "attnzoo_backend"):
        region.attnzoo_backend = current.forced
        region.recompute_fn = _setting("forced", current.forced)(region.recompute_fn)


def forced_backend() -> str | None:
    return current.forced


def backends_for(device: torch.device) -> tuple[str, ...]:
    """The backends that a call on this device is offered to, in order."""
    default = FASTEST_FIRST.get(device.type, ("portable",))
    if current.forced in ("portable", "reference"):
        return (current.forced,)
    if current.forced:
        return (current.forced, *[name for name in default if name != current.forced])
    return default


def use_kernels(**kernels: Kernel) -> AbstractContextManager[Any]:
    """Tries these before any backend, each for the operator of its name. An exporter needs it."""
    return _setting("kernels", kernels)


def record_backends() -> AbstractContextManager[set[str]]:
    """Collects the names of the backends that run this thread's attention."""
    return _setting("used", set())


def explain_backends() -> AbstractContextManager[list[Choice]]:
    """Collects a `Choice` for each of this thread's uncompiled calls of an operator."""
    return _setting("choices", [])


def use_counting() -> AbstractContextManager[list[int]]:
    """Runs only definitions. Operators with a `count` are skipped, and their MACs collected."""
    return _setting("macs", [])
