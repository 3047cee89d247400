"""Finds the layers of a model that adapters know."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeVar

from torch import nn

from .adapter import FastPath
from .subclass import original_class

Kind = TypeVar("Kind", bound=FastPath)


def check_model(model: Any, caller: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{caller} needs a torch.nn.Module, not a {type(model).__name__}. "
            "From spandrel's loader, pass its `.model`"
        )


def find(model: nn.Module, kinds: Sequence[type[Kind]]) -> dict[str, Kind]:
    """The outermost modules that one of `kinds` matches, by name. The first that does takes it."""
    found: dict[str, Kind] = {}
    inside: set[nn.Module] = set()
    chained = {
        first
        for module in model.modules()
        if type(module) is nn.Sequential
        for first, second in pairwise(module)
        if original_class(first) is original_class(second)
    }
    for path, module in model.named_modules():
        # torch.compile's wrapper has the attributes of what it wraps, and is part of its name.
        if module in inside or "_orig_mod" in module._modules:
            continue
        if kind := next((kind for kind in kinds if kind.matches(module)), None):
            path = ".".join(part for part in path.split(".") if part != "_orig_mod")
            found[path] = kind(path, module)
            found[path].feeds_its_like = module in chained
            if kind.method == "forward":
                inside.update(module.modules())
    return found
