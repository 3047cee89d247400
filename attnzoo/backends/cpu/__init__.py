"""Numba kernels for any CPU, on torch's own threads. Each module registers its own."""

from . import (
    attention,
    channel,
    depthwise,
    features,
    group,
    indexed,
    linear,
    local_gelu,
    pooled,
    resample,
    rolling,
    topk,
    unit_heads,
    windows,
    winograd,
)
