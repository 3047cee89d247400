"""Gives every layer that an adapter knows, and whose trial passes, its fast path."""

from collections.abc import Sequence

from torch import nn

from . import subclass
from .adapter import FastPath
from .families import ADAPTERS, OTHER_PARTS
from .report import AccelerationReport
from .search import check_model, find
from .trial import objection


def accelerate(model: nn.Module, *, adapters: Sequence[type[FastPath]] = ()) -> AccelerationReport:
    """Makes `model` give the same result faster, in place, in inference and in training.

    Every weight keeps its name, shape and identity. A layer runs its own code whenever it has
    hooks inside, active dropout, or a part that was replaced after this call.

    Args:
        model: Any module. One with no layer that we know is left as it is.
        adapters: Your own, for other hosts. They are tried before ours.

    Returns:
        Which layers were accelerated, and why the others that were recognised were not.
    """
    check_model(model, "accelerate")
    report = AccelerationReport({}, {})
    for path, adapter in find(model, [*adapters, *ADAPTERS, *OTHER_PARTS]).items():
        if reason := objection(adapter):
            report.skipped[path] = reason
        else:
            subclass.install(adapter)
            report.accelerated[path] = type(adapter).__name__
    return report
