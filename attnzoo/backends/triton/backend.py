"""The backend that Triton's kernels register with, its GPU, and the calls that it takes."""

import ctypes
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ...dispatch import Checks, register_backend
from ...ops.precision import HALF, compute_dtype
from ..eager import needs_gradient, why_not_eager

INTERPRETING = triton.knobs.runtime.interpret
RIVALS_TORCH = not INTERPRETING  # the interpreter is there to run the kernels, not to be fast
WIDEST_HEAD = 128  # in 99 KB, any pass in half precision fits, and any forward pass in float32

if torch.cuda.is_available() and not INTERPRETING:
    # Triton builds its driver with a C compiler. Without one this import fails, and dispatch then
    # passes the whole backend over.
    _ = triton.runtime.driver.active

if INTERPRETING:
    from triton.runtime.interpreter import interpreter_builder

    # It would spend half its time on overflow checks, whose results it never reads.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)


class Hardware(NamedTuple):
    multiprocessors: int
    shared_memory: int
    """The bytes that one program may have: 99 KB on an RTX card, 163 on an A100, 227 on an H100."""

    @property
    def roomy(self) -> bool:
        return self.shared_memory >= 163 * 1024


WITHOUT_GPU = Hardware(4, 227 * 1024)
"""Stands for the GPU when kernels are interpreted, or only compiled."""


def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return WITHOUT_GPU
    gpu: Any = torch.cuda.get_device_properties(device)
    return Hardware(gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


def _why_unavailable(device: torch.device) -> str | None:
    if INTERPRETING:
        return None
    if device.type != "cuda" or torch.version.hip:
        return "it needs an NVIDIA GPU, or TRITON_INTERPRET=1 to check it slowly on a CPU"
    if torch.cuda.get_device_capability(device)[0] < 8:
        return "it needs a GPU of compute capability 8.0 or more"
    return None


def driver_version() -> str:
    """From NVML, which comes with the driver. Torch has no call for it."""
    version = ctypes.create_string_buffer(80)
    with suppress(OSError):
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
        nvml.nvmlInit_v2()
        nvml.nvmlSystemGetDriverVersion(version, len(version))
        nvml.nvmlShutdown()
    return version.value.decode() or "unknown"


def _environment(device: torch.device) -> str:
    if INTERPRETING:
        return f"interpreter {device.type} {triton.__version__}"
    gpu = torch.cuda.get_device_name(device), hardware(device), driver_version()
    return f"{gpu} {triton.__version__} {torch.backends.cudnn.version()}"


def _input_size(device: torch.device) -> tuple[int, int, int]:
    """Three tiles of 64 pixels for each multiprocessor, on maps that end within a tile."""
    if INTERPRETING:
        return 1, 5, 9
    return -(-3 * 64 * hardware(device).multiprocessors // (37 * 53)), 37, 53


TRITON = register_backend("triton", _why_unavailable, Checks(_environment, _input_size, True))


def why_not_dtype(dtype: torch.dtype) -> str | None:
    if dtype not in (*HALF, torch.float32):
        return f"it has no kernels for {dtype}"
    return "Triton's interpreter lacks bfloat16" if INTERPRETING and dtype == HALF[0] else None


def why_not_kernel(x: Tensor, *others: Tensor | None) -> str | None:
    return why_not_eager(x, *others) or why_not_dtype(compute_dtype(x))


def why_not_head(q: Tensor, most: int = WIDEST_HEAD) -> str | None:
    size = q.shape[-1]
    return f"its heads have at most {most} channels here, not {size}" if size > most else None


def why_not_gradients(q: Tensor, *others: Tensor | None, cost: int = 1) -> str | None:
    """In float32, a backward pass needs up to 1.5 KB of shared memory a channel, times `cost`."""
    if not needs_gradient(q, *others) or q.dtype in HALF:
        return None
    reason = why_not_head(q, (128 if hardware(q.device).roomy else 64) // cost)
    return reason and f"with gradients in float32, {reason}"


def why_not_weights(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    """`why_not_kernel`, for a kernel that reads a layer's weight and bias in place."""
    if not all(w.is_contiguous() for w in (weight, bias) if w is not None and w.ndim <= 2):
        return "a parameter is not dense"
    return why_not_kernel(x, weight, bias)
