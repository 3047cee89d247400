"""Interchangeable attention blocks for image restoration."""

from . import ops, symmetry, testing
from .blocks import Attention, QKVAttention
from .counting import macs
from .ops.dispatch import backend_status, record_backends, use_backend
from .registry import BlockInfo, build, build_at, info, names, register, spec
from .swap import Adapter, HostAttention, SwapReport, swap

__all__ = [
    "Adapter",
    "Attention",
    "BlockInfo",
    "HostAttention",
    "QKVAttention",
    "SwapReport",
    "backend_status",
    "build",
    "build_at",
    "info",
    "macs",
    "names",
    "ops",
    "record_backends",
    "register",
    "spec",
    "swap",
    "symmetry",
    "testing",
    "use_backend",
]
