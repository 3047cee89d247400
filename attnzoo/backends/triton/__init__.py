"""Our kernels for NVIDIA GPUs. None is compiled again for a new image size."""

from . import box, channel, conv, depthwise, indexed, linear, norm, packing, pooled, resample, topk
