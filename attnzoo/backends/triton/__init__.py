"""Our kernels for NVIDIA GPUs. Short of 2³¹ elements, a new image size compiles none again."""

from . import (
    box,
    channel,
    conv,
    depthwise,
    indexed,
    linear,
    norm,
    packing,
    pooled,
    resample,
    topk,
    unit_heads,
)
