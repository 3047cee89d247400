"""Our kernels for NVIDIA GPUs. None is compiled again for a new image size."""

from .box import box_attention
from .channel import channel_attention
from .conv import convolve
from .depthwise import depthwise_conv
from .linear import linear_add, mlp, norm_linear
from .norm import layer_norm
from .packing import pack
from .pooled import downsampled_attention, tea_attention
from .resample import resample_pair
from .runtime import why_unavailable

__all__ = [
    "box_attention",
    "channel_attention",
    "convolve",
    "depthwise_conv",
    "downsampled_attention",
    "layer_norm",
    "linear_add",
    "mlp",
    "norm_linear",
    "pack",
    "resample_pair",
    "tea_attention",
    "why_unavailable",
]
