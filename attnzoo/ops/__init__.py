"""Functions on tensors. Each is a plain definition, for which a backend may have a kernel."""

from .attention import full_attention, sliding_attention, window_attention
from .channel import channel_attention
from .indexed import indexed_attention
from .linear import linear_attention
from .norm import normalize_heads
from .pooling import average_pool, pooled_attention
from .resample import resample
from .topk import topk_attention

__all__ = [
    "average_pool",
    "channel_attention",
    "full_attention",
    "indexed_attention",
    "linear_attention",
    "normalize_heads",
    "pooled_attention",
    "resample",
    "sliding_attention",
    "topk_attention",
    "window_attention",
]
