"""Numba kernels for any CPU, on torch's own threads."""

import torch

from .attention import box_attention
from .channel import channel_attention
from .depthwise import depthwise_conv
from .group import group_attention
from .linear import linear_add, mlp, norm_linear
from .pooled import average_pool, dense_attention, pooled_attention, tea_attention
from .resample import resample
from .rolling import gated_mlp, linear_depthwise
from .windows import attention_layer

__all__ = [
    "attention_layer",
    "average_pool",
    "box_attention",
    "channel_attention",
    "dense_attention",
    "depthwise_conv",
    "gated_mlp",
    "group_attention",
    "linear_add",
    "linear_depthwise",
    "mlp",
    "norm_linear",
    "pooled_attention",
    "resample",
    "tea_attention",
]


def why_unavailable(device: torch.device) -> str | None:
    return None if device.type == "cpu" else "it runs only on a CPU"
