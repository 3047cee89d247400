"""Chooses who runs each call of an operator: a backend's fast path, or the definition.

A backend is a module under `backends`, imported on first use. It has `why_unavailable(device)`,
and a `FastPath` named after each operator that it speeds up.
"""

import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any, Literal, NamedTuple, TypeVar, cast

import torch
from torch.autograd import forward_ad

from .. import backends
from ..suggest import unknown

Function = TypeVar("Function", bound=Callable[..., Any])
Role = Literal["attention", "fusion", "support"]
"""`use_backend` is binding for attention, and a preference for support. A fusion is attention that
only some backends offer: if the chosen one doesn't, its definition runs, never another backend."""

BACKENDS = ("triton", "cpu", "portable", "natten", "xformers", "flex", "reference")
FASTEST_FIRST = {"cuda": ("triton", "portable"), "cpu": ("cpu", "portable")}


class FastPath(NamedTuple):
    """Both take the operator's arguments. `why_not` returns None for a call that `run` can do."""

    run: Callable[..., Any]
    why_not: Callable[..., str | None] = lambda *args: None


class _State:
    # Shared by all threads, because autograd recomputes checkpointed layers in its own.
    forced: str | None = None
    used: set[str] | None = None
    macs: list[int] | None = None
    paths: Mapping[str, FastPath] | None = None


_state = _State()
_import_errors: dict[str, str | None] = {}


@contextmanager
def _setting(name: str, value: Any) -> Iterator[Any]:
    before = getattr(_state, name)
    setattr(_state, name, value)
    try:
        yield value
    finally:
        setattr(_state, name, before)


def use_backend(name: str) -> AbstractContextManager[str]:
    """Run attention on this backend. A call that it can't run is an error that says why."""
    if name.lower() not in BACKENDS:
        raise unknown("backend", name, BACKENDS)
    return _setting("forced", name.lower())


def use_paths(**paths: FastPath) -> AbstractContextManager[Any]:
    """Tries these before any backend, each for the operator of its name. An exporter needs it."""
    return _setting("paths", paths)


def record_backends() -> AbstractContextManager[set[str]]:
    """Collects the backends that run attention. "torch" is a definition run as it stands."""
    return _setting("used", set())


def use_counting() -> AbstractContextManager[list[int]]:
    """Runs only definitions. Operators with a `count` are skipped, and their MACs collected."""
    return _setting("macs", [])


def forced_backend() -> str | None:
    return _state.forced


def import_error(name: str) -> str | None:
    """Imports a backend, and returns what went wrong, if anything."""
    if name not in _import_errors:
        try:
            importlib.import_module(f"{backends.__name__}.{name}")
            _import_errors[name] = None
        except Exception as error:  # a compiled package that fits another torch raises anything
            _import_errors[name] = f"importing it failed ({type(error).__name__}: {error})"
    return _import_errors[name]


def transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return forward_ad._current_level >= 0 or (
        not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()
    )


def _why_unavailable(name: str, device: torch.device) -> str | None:
    if name in ("triton", "cpu") and transformed():  # a kernel would drop tangents, silently
        return "its kernels take no part in torch.func or forward-mode differentiation"
    if torch.compiler.is_compiling():
        from .traced import constant_import_error

        error = constant_import_error(name)
    else:
        error = import_error(name)
    return error or getattr(backends, name).why_unavailable(device)


def backend_status(device: torch.device | str) -> dict[str, str | None]:
    """For each backend, None if it runs on this device, or else the reason."""
    return {name: _why_unavailable(name, torch.device(device)) for name in BACKENDS}


def _choose(op: str, role: Role, args: tuple[Any, ...]) -> tuple[str, FastPath | None]:
    if _state.paths and op in _state.paths and _state.paths[op].why_not(*args) is None:
        return "torch", _state.paths[op]
    device, forced = args[0].device, _state.forced
    candidates: tuple[str, ...] = FASTEST_FIRST.get(device.type, ("portable",))
    if forced == "reference":
        return forced, None
    if forced:
        alone = forced == "portable" or role == "fusion"
        candidates = (forced,) if alone else (forced, *candidates)
    for name in candidates:
        reason = _why_unavailable(name, device)
        path = None if reason else getattr(getattr(backends, name), op, None)
        if path is not None:
            reason = path.why_not(*args)
            if reason is None:
                return name, path
        if reason and role == "attention" and name == forced:
            raise RuntimeError(f"the {name} backend can't run this call: {reason}")
    return "torch", None


def operator(
    role: Role = "support", count: Callable[..., tuple[Any, int]] | None = None
) -> Callable[[Function], Function]:
    """Makes a definition, whose first argument is a tensor, open to fast paths.

    `count` stands in for a definition that does more work than its algorithm: it returns a result
    of the right shape, and the MACs.
    """

    def decorate(definition: Function) -> Function:
        op = definition.__name__

        @wraps(definition)
        def run(*args: Any) -> Any:
            if _state.macs is not None:
                result, macs = count(*args) if count else (definition(*args), 0)
                _state.macs.append(macs)
                return result
            name, path = _choose(op, role, args)
            attends = role == "attention" or (role == "fusion" and path is not None)
            if attends and not torch.compiler.is_compiling() and _state.used is not None:
                _state.used.add(name)
            return definition(*args) if path is None else path.run(*args)

        return cast(Function, run)

    return decorate
