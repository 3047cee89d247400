"""The backend that the CPU's kernels register with, and what most of them ask of a call."""

import llvmlite
import numba
import torch
from llvmlite import binding
from torch import Tensor

from ...dispatch import Checks, register_backend
from ..eager import why_not_eager
from .simd import AVX512


def _why_unavailable(device: torch.device) -> str | None:
    return None if device.type == "cpu" else "it runs only on a CPU"


def _environment(_: torch.device) -> str:
    processor = f"{binding.get_process_triple()}, {binding.get_host_cpu_name()}, AVX-512 {AVX512}"
    return f"{processor}, Numba {numba.__version__}, llvmlite {llvmlite.__version__}"


def _input_size(_: torch.device) -> tuple[int, int, int]:
    """Two bands of rows, and a row that ends within a strip, for every other thread."""
    return max(torch.get_num_threads() // 2, 2), 35, 21


CPU = register_backend("cpu", _why_unavailable, Checks(_environment, _input_size, False))


def why_not_float32(*tensors: Tensor | None) -> str | None:
    if reason := why_not_eager(*tensors):
        return reason
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if not all(x is None or (x.is_cpu and x.dtype == torch.float32) for x in tensors):
        return "it takes only float32 tensors on a CPU"
    return None
