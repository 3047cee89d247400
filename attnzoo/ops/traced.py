"""Lets torch.compile import a backend. Apart, because the decorator loads the whole compiler."""

import torch

from .dispatch import import_error


@torch.compiler.assume_constant_result
def constant_import_error(name: str) -> str | None:
    return import_error(name)
