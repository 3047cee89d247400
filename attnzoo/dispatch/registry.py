"""The operators and backends by name, and the kernels that each backend has registered."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch.autograd import forward_ad

from ..suggest import unknown

Function = TypeVar("Function", bound=Callable[..., Any])
Role = Literal["attention", "fused attention", "support"]
"""`use_backend` is binding for attention, and a preference for support. Fused attention that the
chosen backend lacks runs as its definition, and never on another backend."""


class Operator(NamedTuple):
    """See `operator` for the fields."""

    name: str
    role: Role
    definition: Callable[..., Any]
    call: Callable[..., Any]
    arguments: list[str]
    maps: tuple[bool, ...]
    real_channels: Callable[..., torch.Tensor] | None
    smooth: Callable[..., torch.Tensor] | None
    sizes: Callable[..., dict[str, tuple[int, int]]] | None


def _accept(*_: Any) -> None:
    return None


class Kernel(NamedTuple):
    """Both take the operator's arguments. `why_not` returns None for a call that `run` can do."""

    run: Callable[..., Any]
    why_not: Callable[..., str | None] = _accept
    rivals_torch: bool = False
    """Torch has a kernel for the same job, so this one serves only where it is faster."""
    repeatable_gradients: bool = True


class Checks(NamedTuple):
    """What the check on first use needs to know of a backend that compiles its kernels."""

    environment: Callable[[torch.device], str]
    """The hardware, driver and compiler, for which a verdict holds."""
    input_size: Callable[[torch.device], tuple[int, int, int]]
    """A batch, height and width that fill the device."""
    compiles_sizes: bool
    """Whether another width or window means other machine code."""


@dataclass
class Backend:
    name: str
    why_unavailable: Callable[[torch.device], str | None] = _accept
    checks: Checks | None = None
    kernels: dict[str, Kernel] = field(default_factory=dict)

    def kernel(
        self, operator: str, why_not: Callable[..., str | None] = _accept, **traits: bool
    ) -> Callable[[Function], Function]:
        """Registers a function as this backend's kernel for the named operator."""
        if operator not in OPERATORS:
            raise unknown("operator", operator, OPERATORS)

        def add(run: Function) -> Function:
            self.kernels[operator] = Kernel(run, why_not, **traits)
            return run

        return add


OPERATORS: dict[str, Operator] = {}
BACKENDS = {
    name: Backend(name)
    for name in ("triton", "cpu", "portable", "natten", "xformers", "flex", "reference")
}


def register_backend(
    name: str,
    why_unavailable: Callable[[torch.device], str | None] = _accept,
    checks: Checks | None = None,
) -> Backend:
    """Describes one of `BACKENDS`, and returns it for its kernels to register with."""
    backend = BACKENDS[name]
    backend.why_unavailable, backend.checks = why_unavailable, checks
    return backend


@cache
def _import_error(name: str) -> str | None:
    try:
        importlib.import_module(f"attnzoo.backends.{name}")
    except Exception as error:  # a compiled package that fits another torch raises anything
        return f"importing it failed ({type(error).__name__}: {error})"
    return None


def why_unavailable(name: str, device: torch.device) -> str | None:
    """Imports a backend, and asks it whether it runs on this device."""
    if name not in BACKENDS:
        raise unknown("backend", name, BACKENDS)
    return _import_error(name) or BACKENDS[name].why_unavailable(device)


def transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return forward_ad._current_level >= 0 or (
        not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()
    )
