"""Numba kernels for any CPU, on torch's own threads. Each module registers its own."""

from . import (
    attention,
    channel,
    depthwise,
    group,
    linear,
    local_gelu,
    pooled,
    resample,
    rolling,
    unit_heads,
    windows,
    winograd,
)
