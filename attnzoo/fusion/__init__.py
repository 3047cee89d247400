"""All that reads a module's weights to run several steps at once, and all padding of widths.

Blocks and backbones state their formulas. A fusion gives the same result sooner, or stands aside.
"""

from ..dispatch.fusable import fusing
from . import blocks as blocks
from .layers import convolve, gated_mlp, mlp, normalize, register, residual, stream
from .weights import READERS, Conv, Linear, Norm, has_hooks

__all__ = [
    "READERS",
    "Conv",
    "Linear",
    "Norm",
    "convolve",
    "fusing",
    "gated_mlp",
    "has_hooks",
    "mlp",
    "normalize",
    "register",
    "residual",
    "stream",
]
