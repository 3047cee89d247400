"""Interchangeable attention blocks for image restoration."""

from . import fusion, ops, symmetry, testing
from .attention_maps import attention_map
from .blocks import Attention, QKVAttention, QKVOptions
from .channels_first import ChannelsFirst
from .counting import macs
from .dispatch import backend_status, explain_backends, record_backends, use_backend
from .dispatch.verdicts import KernelWarning
from .hosts import AccelerationReport, Adapter, HostAttention, SwapReport, accelerate, swap
from .registry import BlockInfo, build, build_at, info, names, register, spec

__all__ = [
    "AccelerationReport",
    "Adapter",
    "Attention",
    "BlockInfo",
    "ChannelsFirst",
    "HostAttention",
    "KernelWarning",
    "QKVAttention",
    "QKVOptions",
    "SwapReport",
    "accelerate",
    "attention_map",
    "backend_status",
    "build",
    "build_at",
    "explain_backends",
    "fusion",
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
