"""Restorers that take any attention block."""

from .base import Restorer
from .presets import PRESETS, Preset, build

__all__ = ["PRESETS", "Preset", "Restorer", "build"]
