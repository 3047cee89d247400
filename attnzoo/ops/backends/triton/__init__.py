"""Our kernels for NVIDIA GPUs. None is compiled again for a new image size."""

from .box import box_attention
from .channel import channel_attention
from .depthwise import depthwise_conv
from .linear import linear_add, mlp, norm_linear
from .pooled import downsampled_attention, tea_attention
from .resample import resample_pair
from .runtime import why_unavailable

__all__ = [
    "box_attention",
    "channel_attention",
    "depthwise_conv",
    "downsampled_attention",
    "linear_add",
    "mlp",
    "norm_linear",
    "resample_pair",
    "tea_attention",
    "why_unavailable",
]
