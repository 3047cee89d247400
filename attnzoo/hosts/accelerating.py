"""Gives every layer that an adapter knows, and whose trial passes, its fast path."""

from collections.abc import Sequence

from torch import nn

from . import subclass
from .adapter import FastPath
from .families import ADAPTERS, OTHER_PARTS
from .families.convolution import Convolution
from .report import AccelerationReport
from .search import check_model, find
from .trial import Verdicts, objection


def accelerate(model: nn.Module, *, adapters: Sequence[type[FastPath]] = ()) -> AccelerationReport:
    """Makes `model` give the same result faster, in place, in inference and in training.

    Every weight keeps its name, shape and identity. A layer runs its own code whenever it has
    hooks inside, active dropout, or a part that was replaced after this call.

    Args:
        model: Any module. In one with no attention that we know, only convolutions gain.
        adapters: Your own, for other hosts. They are tried before ours.

    Returns:
        Which layers were accelerated, and why the others that were recognised were not.
    """
    check_model(model, "accelerate")
    report = AccelerationReport({}, {})
    verdicts: Verdicts = {}
    for path, adapter in find(model, [*adapters, *ADAPTERS, *OTHER_PARTS]).items():
        taken = {path: adapter}
        if reason := objection(adapter, verdicts):
            report.skipped[path] = reason
            inside = find(adapter.layer, [Convolution]) if adapter.method == "forward" else {}
            taken = {f"{path}.{name}".lstrip("."): part for name, part in inside.items()}
        for name, each in taken.items():
            subclass.install(each)
            report.accelerated[name] = type(each).__name__
    return report
