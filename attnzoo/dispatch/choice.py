"""Offers each call of an operator to the backends in turn, and runs the first that takes it."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import torch
from torch.utils.checkpoint import _StopRecomputationError

from ..devices import is_out_of_memory
from . import registry, verdicts
from .registry import BACKENDS, OPERATORS, Function, Operator, Role, transformed
from .settings import Choice, backends_for, current, keep_for_recomputation
from .variants import variant_of


def operator(
    role: Role = "support",
    *,
    maps: str,
    count: Callable[..., tuple[Any, int]] | None = None,
    real_channels: Callable[..., torch.Tensor] | None = None,
    smooth: Callable[..., torch.Tensor] | None = None,
    sizes: Callable[..., dict[str, tuple[int, int]]] | None = None,
) -> Callable[[Function], Function]:
    """Makes a definition, whose first argument is a tensor, open to the backends' kernels.

    Args:
        role: What `use_backend` means for it.
        maps: The names of its (B, H, W, ...) arguments, which a check replaces with larger ones.
        count: For a definition that does more work than its algorithm. It returns a result of the
            right shape, and the MACs.
        real_channels: For maps with padding, which a kernel may take to be zero. It returns a mask
            of their last axis.
        smooth: For a definition with kinks. It returns a (B, H, W) mask of the pixels far enough
            from them that rounding can't change their gradient.
        sizes: For maps of different sizes. Given a check's (H, W) and then the arguments, without
            their tensors, it returns by name the (H, W) of each map that needs another.
    """

    def decorate(definition: Function) -> Function:
        parameters = inspect.signature(definition).parameters.values()
        names = [each.name for each in parameters]
        defaults = {
            each.name: each.default for each in parameters if each.default is not each.empty
        }

        @wraps(definition)
        def run(*args: Any, **kwargs: Any) -> Any:
            if kwargs or len(args) != len(names):
                rest, given = names[len(args) :], defaults | kwargs
                fits = all(name in given for name in rest) and all(name in rest for name in kwargs)
                if not (rest and fits):
                    return definition(*args, **kwargs)  # for Python's own TypeError
                args = (*args, *[given[name] for name in rest])
            if current.macs is not None:
                result, macs = count(*args) if count else (definition(*args), 0)
                current.macs.append(macs)
                return result
            return _dispatch(entry, args)

        is_map = tuple(name in maps.split() for name in names)
        hints = real_channels, smooth, sizes
        entry = Operator(definition.__name__, role, definition, run, names, is_map, *hints)
        OPERATORS[entry.name] = entry
        return cast(Function, run)

    return decorate


def backend_status(device: torch.device | str) -> dict[str, str | None]:
    """For each backend, None if it runs on `device`, or else the reason."""
    return {name: registry.why_unavailable(name, torch.device(device)) for name in BACKENDS}


def _dispatch(op: Operator, args: tuple[Any, ...]) -> Any:
    kernel = current.kernels.get(op.name) if current.kernels else None
    if kernel is not None and kernel.why_not(*args) is None:
        return kernel.run(*args)
    keep_for_recomputation()
    backends = backends_for(args[0].device)
    alone = current.forced and op.role == "fused attention"
    return _offer(op, args, backends[:1] if alone else backends, {})


def _offer(
    op: Operator, args: tuple[Any, ...], backends: tuple[str, ...], declined: dict[str, str]
) -> Any:
    if not backends:
        _record(op, "reference" if current.forced == "reference" else "torch", declined)
        return op.definition(*args)
    name, rest = backends[0], backends[1:]
    forced, reason = name == current.forced, _why_not(name, op, args)
    if reason and forced and op.role == "attention":
        raise verdicts.refusal(name, reason)
    kernel, variant = None if reason else BACKENDS[name].kernels.get(op.name), None
    if kernel is not None and BACKENDS[name].checks is not None:
        variant = variant_of(name, op, args)
        reason = _outside_traces(verdicts).why_rejected(variant, forced)
    if reason or kernel is None:
        return _offer(op, args, rest, declined | {name: reason or "it has no kernel for this"})
    try:
        result = kernel.run(*args)
    except Exception as error:
        if variant is None or isinstance(error, _StopRecomputationError) or is_out_of_memory(error):
            raise
        # If the next backend raises too, the fault is in the call and not in the kernel.
        result = _offer(op, args, rest, declined | {name: f"its kernel raised {error!r}"})
        verdicts.reject(variant, error, forced)
        return result
    _record(op, name, declined)
    return result


def _why_not(name: str, op: Operator, args: tuple[Any, ...]) -> str | None:
    if reason := _outside_traces(registry).why_unavailable(name, args[0].device):
        return reason
    if BACKENDS[name].checks is not None and transformed():  # it would drop tangents, silently
        return "its kernels take no part in torch.func or forward-mode differentiation"
    kernel = BACKENDS[name].kernels.get(op.name)
    return None if kernel is None else kernel.why_not(*args)


def _outside_traces(module: Any) -> Any:
    """`module`, or under torch.compile its twin, whose functions the compiler calls as they are."""
    if not torch.compiler.is_compiling():
        return module
    from . import traced

    return traced


def _record(op: Operator, backend: str, declined: dict[str, str]) -> None:
    if torch.compiler.is_compiling():
        return
    if current.choices is not None:
        current.choices.append(Choice(op.name, backend, declined))
    whole = op.role == "fused attention" and backend not in ("torch", "reference")
    if current.used is not None and (op.role == "attention" or whole):
        current.used.add(backend)
