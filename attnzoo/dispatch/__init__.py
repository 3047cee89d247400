"""Chooses who runs each call of an operator: a backend's kernel, or the definition.

A backend is a module under `attnzoo.backends`, imported on first use, that registers its kernels.
"""

from .choice import backend_status, operator
from .registry import BACKENDS, Checks, Kernel, register_backend, transformed
from .settings import (
    Choice,
    explain_backends,
    forced_backend,
    record_backends,
    use_backend,
    use_counting,
    use_kernels,
)

__all__ = [
    "BACKENDS",
    "Checks",
    "Choice",
    "Kernel",
    "backend_status",
    "explain_backends",
    "forced_backend",
    "operator",
    "record_backends",
    "register_backend",
    "transformed",
    "use_backend",
    "use_counting",
    "use_kernels",
]
