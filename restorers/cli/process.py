"""Settings for a whole process, which only the command may make: they would outlive a call."""

import atexit
import ctypes
import gc
import platform
import threading

_IMPORT_SECONDS = 3
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def collect_less() -> None:
    """Scanning torch's objects, as they are imported and at exit, is a third of a short command."""
    resume = threading.Timer(_IMPORT_SECONDS, gc.set_threshold, gc.get_threshold())
    resume.daemon = True
    gc.set_threshold(0)
    resume.start()
    atexit.register(gc.freeze)


def keep_freed_memory() -> None:
    """Or else every layer hands its maps back to the system, and the next one faults them in."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it allows
        mallopt(_M_TRIM_THRESHOLD, 2**30)
