"""Settings for a whole process, which only the command may make: they would outlive a call."""

import atexit
import ctypes
import gc
import platform
from importlib import import_module

import restorers

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def import_without_collecting(function: str) -> None:
    """Scanning torch's objects, as they are imported and at exit, is a third of a short command."""
    gc.disable()
    try:
        import_module("attnzoo")
        getattr(restorers, function, None)  # the API's function of the command's name, if any
    finally:
        gc.freeze()
        gc.enable()
    gc.set_threshold(10_000)  # Numba and torch's optimizers import as much again, later
    atexit.register(gc.freeze)


def keep_freed_memory() -> None:
    """Or else every layer hands its maps back to the system, and the next one faults them in."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it allows
        mallopt(_M_TRIM_THRESHOLD, 2**30)
