"""What torch.compile runs as it traces, and not later. Apart, as this loads the whole compiler."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from . import registry, verdicts
from .variants import Variant, rebuilt


@torch.compiler.assume_constant_result
def why_unavailable(name: str, device: torch.device) -> str | None:
    return registry.why_unavailable(name, device)


def why_rejected(variant: Variant, forced: bool) -> str | None:
    return _why_rejected(_plain(variant), forced)


@torch.compiler.assume_constant_result
def _why_rejected(plain: tuple[Any, ...], forced: bool) -> str | None:
    return verdicts.why_rejected(_named(plain), forced)


def _plain(value: Any) -> Any:
    """As constants: the compiler can't hand over symbolic widths, or named tuples that it made."""
    if isinstance(value, tuple):
        return (type(value), *[_plain(x) for x in value])
    return guard_scalar(value) if isinstance(value, (int, torch.SymInt)) else value


def _named(value: Any) -> Any:
    return rebuilt(value[0], [_named(x) for x in value[1:]]) if isinstance(value, tuple) else value
