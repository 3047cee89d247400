"""Where a job runs, the memory that it has and takes, and at what precision it is scored."""

import gc
import itertools
import platform
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import distributions
from pathlib import Path

import psutil
import torch
from torch.autograd import profiler_legacy

from attnzoo.dispatch import forced_backend, use_backend

Device = str | torch.device | None

_OWN_GROUPS, _ALL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # cgroups v2 and v1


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


def free_memory() -> int:
    """Bytes of main memory that this process can still take."""
    held = psutil.Process().memory_info().rss
    under_limits = (max(0, limit - held) for limit in _memory_limits())
    return min([psutil.virtual_memory().available, *under_limits])


def _memory_limits() -> Iterator[int]:
    """Those of a container or a cluster's job, which psutil doesn't know."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, kind, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents) if kind in _LIMIT_FILES else ():
            with suppress(OSError, ValueError):  # no file, or "max"
                yield int((_ALL_GROUPS / kind / folder / _LIMIT_FILES[kind]).read_text())


def peak_memory(call: Callable[[], object], device: torch.device) -> int:
    """The most bytes that torch's allocator holds during a call, beyond what it held before."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    if not torch.autograd._profiler_enabled():
        return _peak_on_cpu(call)
    # A thread has one profiler, and this thread's is the user's.
    gradients = torch.is_grad_enabled()
    autocast = torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu"))
    if backend := forced_backend():
        call = use_backend(backend)(call)  # type: ignore[operator]
    with ThreadPoolExecutor(1, initializer=torch.set_grad_enabled, initargs=(gradients,)) as pool:
        return pool.submit(autocast(_peak_on_cpu), call).result()


def _peak_on_cpu(call: Callable[[], object]) -> int:
    """With the older profiler: a process has one Kineto session, and ours would end the user's."""
    collecting = gc.isenabled()
    torch.autograd._enable_profiler_legacy(profiler_legacy.profile(profile_memory=True).config())
    gc.disable()  # torch would print a warning if older garbage were freed while it watches
    try:
        call()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
        if collecting:
            gc.enable()
    changes = (event.cpu_memory_usage() for events in threads for event in events)
    return max(itertools.accumulate(changes, initial=0))


def versions() -> dict[str, str]:
    installed = next((found.version for found in distributions(name="attnzoo")), "not installed")
    return {"attnzoo": installed, "torch": torch.__version__, "python": platform.python_version()}


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """No autocast, TF32 or bfloat16 products, so that a score does not depend on the hardware."""
    with _ieee_while_needed, torch.autocast(device.type, enabled=False):
        yield


class _SharedIeee:
    """Torch's settings are the process's, so the last thread to leave puts them back."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                _set_ieee(self._undo)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


_ieee_while_needed = _SharedIeee()


def _set_ieee(undo: ExitStack) -> None:
    """A setting of "none" reads as its parent's, so each is read once its parents are cleared."""
    # The public property for all of mkldnn writes another setting than it reads.
    read, write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    parents = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
    for key in [*parents, ("cuda", "matmul"), ("mkldnn", "matmul")]:
        undo.callback(write, *key, read(*key))
        write(*key, "none")
    # Torch raises where the older setting for products disagrees with the newer.
    undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")
    write("generic", "all", "ieee")
    for key in itertools.product(("cuda", "mkldnn"), ("conv", "rnn")):
        if read(*key) != "ieee":  # cuDNN's default, once overwritten, could not be set again
            undo.callback(write, *key, read(*key))
            write(*key, "ieee")
