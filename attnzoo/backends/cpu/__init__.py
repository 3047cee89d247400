"""Numba kernels for any CPU, on torch's own threads. Each module registers its own."""

from . import (
    attention,
    channel,
    channel_windows,
    depthwise,
    features,
    group,
    indexed,
    linear,
    local_gelu,
    pooled,
    resample,
    rolling,
    spatial_gate,
    topk,
    unit_heads,
    windows,
    winograd,
)
