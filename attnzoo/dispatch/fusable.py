"""Lets a fusion stand in for a module's `forward`, as a kernel does for an operator."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

from .registry import Function
from .settings import current, keep_for_recomputation

FUSIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""By the `forward` that each stands for, so a subclass or a patch that changes it is left alone."""


def fusing() -> bool:
    """False while the formulas themselves are wanted: to count them, or as the reference."""
    keep_for_recomputation()
    return current.macs is None and current.forced != "reference"


def fusable(forward: Function) -> Function:
    """Marks a `forward` for which `attnzoo.fusion` may have a faster way to the same result."""

    @wraps(forward)
    def run(module: Any, *args: Any, **kwargs: Any) -> Any:
        fusion = FUSIONS.get(run) if fusing() else None
        result = None if fusion is None else fusion(module, *args, **kwargs)
        return forward(module, *args, **kwargs) if result is None else result

    return cast(Function, run)
