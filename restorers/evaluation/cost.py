"""What one forward pass costs, with the conditions under which it was measured."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

import attnzoo
from attnzoo.devices import synchronize
from restorers import acceleration
from restorers.cuda_graphs import EAGER_CALLS
from restorers.devices import device_name, peak_memory
from restorers.models.opening import ModelDescriptor

_LEAST_CALLS = 3
_LEAST_SECONDS = 0.5


@dataclass(frozen=True)
class Cost:
    params: int
    macs: int
    latency_ms: float
    peak_memory_mb: float
    backend: str
    dtype: str
    mode: str
    input_size: str
    device: str


def restorer_cost(model: ModelDescriptor, size: tuple[int, int], device: torch.device) -> Cost:
    """Of one image. This moves the module to the device and optimises it, in place."""
    cost = _cost(model.net, (1, model.in_channels or 3, *size), size, device)
    return cost if torch.bfloat16 in model.half_precision else replace(cost, dtype="float32")


def block_cost(block: nn.Module, dim: int, size: tuple[int, int], device: torch.device) -> Cost:
    return _cost(block, (1, *size, dim), size, device)


@torch.no_grad()
def _cost(module: Any, shape: tuple[int, ...], size: tuple[int, int], device: torch.device) -> Cost:
    x = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    macs = module.macs(*size) if hasattr(module, "macs") else attnzoo.macs(module, x)
    module, x = module.to(device).eval(), x.to(device)
    params = sum(weight.numel() for weight in module.parameters())
    with acceleration.mixed_precision(device):
        mixed = params > 0 and torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if mixed else x.dtype
        with attnzoo.record_backends() as backends:
            module(x)  # also the warm-up, which compiles the kernels
        peak = peak_memory(lambda: module(x), device)
    cost = Cost(
        params=params,
        macs=macs,
        latency_ms=latency_ms(module, x),
        peak_memory_mb=peak / 1e6,
        backend="+".join(sorted(backends)) or "torch",
        dtype=str(dtype).removeprefix("torch."),
        mode=acceleration.mode(module),
        input_size="x".join(map(str, x.shape)),
        device=device_name(device),
    )
    acceleration.release(module)
    return cost


@torch.no_grad()
def latency_ms(module: nn.Module, x: Tensor) -> float:
    """This optimises the module, in place."""
    acceleration.optimize(module)
    for _ in range(EAGER_CALLS + 1 if x.is_cuda else 1):  # until its graph is captured
        module(x)
    return 1e3 * median_seconds(lambda: module(x), x.device)


def median_seconds(call: Callable[[], object], device: torch.device) -> float:
    """Wall time of a call that is already warm, waiting for the device each time."""
    times: list[float] = []
    synchronize(device)
    deadline = time.perf_counter() + _LEAST_SECONDS
    while len(times) < _LEAST_CALLS or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times)
