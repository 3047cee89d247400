"""What the kernels ask of a call, box attention apart. Where they decline, definitions run."""

import torch
from torch import Tensor

from ..eager import why_not_eager


def why_not_float32(*tensors: Tensor | None) -> str | None:
    if reason := why_not_eager(*tensors):
        return reason
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if not all(x is None or (x.is_cpu and x.dtype == torch.float32) for x in tensors):
        return "it takes only float32 tensors on a CPU"
    return None
