"""Numba kernels for any CPU, on torch's own threads."""

import torch

from ...dispatch import FastPath
from . import attention


def why_unavailable(device: torch.device) -> str | None:
    return None if device.type == "cpu" else "it runs only on a CPU"


box_attention = FastPath(attention.box_attention)
