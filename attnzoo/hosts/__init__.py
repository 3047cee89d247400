"""Replaces the attention in a model, ours or another author's, and keeps its trained weights."""

from .adapter import Adapter, HostAttention
from .report import LayerReport, SwapReport
from .swapping import swap

__all__ = ["Adapter", "HostAttention", "LayerReport", "SwapReport", "swap"]
