"""Where a job runs, and at what precision it is scored."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distributions
from typing import Any

import torch

Device = str | torch.device | None


def pick_device(device: Device = None) -> torch.device:
    """The named device, or by default the GPU if there is one."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise ValueError(f"unknown device {str(device)!r}: use cpu, cuda or cuda:N")
    if kind == "cuda":
        if int(index or 0) >= torch.cuda.device_count():
            raise ValueError(f"no {device} here: torch sees {torch.cuda.device_count()} GPUs")
        if index:  # kernels launch, and graphs are captured, on the current device
            torch.cuda.set_device(int(index))
    return torch.device(device)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"cpu ({threads} thread{'s' * (threads > 1)})"


def versions() -> dict[str, str]:
    installed = next((found.version for found in distributions(name="attnzoo")), "not installed")
    return {"attnzoo": installed, "torch": torch.__version__, "python": platform.python_version()}


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """No autocast and no TF32, so that a score does not depend on the hardware."""
    matmul: Any = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    # Reading `allow_tf32` raises once `fp32_precision` has been set; writing it sets both.
    before = matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"
    matmul.allow_tf32 = cudnn.allow_tf32 = False
    cudnn.conv.fp32_precision = "ieee"  # or it would inherit torch.backends.fp32_precision
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before
