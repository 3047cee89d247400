"""The exact GELU, to float32's precision."""

import math

from .simd import exp, inline, where


@inline
def gelu(x):
    """gelu(x) and its slope. The normal distribution's tail is Abramowitz and Stegun's 26.2.17."""
    density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    t = 1 / (1 + 0.2316419 * where(x < 0, 0 - x, x))
    series = 1.781477937 + t * (-1.821255978 + t * 1.330274429)
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * series))
    below = where(x < 0, tail, 1 - tail)
    return x * below, below + x * density
