"""Writing files so that a crash or a full disk never damages what was there."""

import hashlib
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


def write_atomically(path: Path, content: bytes | str) -> None:
    name = os.fsencode(path.name)  # the longest that a file system takes has no room to grow
    short = path.name if len(name) < 100 else hashlib.sha256(name).hexdigest()
    partial = path.with_name(f".{short}.partial")
    try:
        _write(partial, "wb", content.encode() if isinstance(content, str) else content)
        _replace(partial, path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error
    # The new name outlasts a power cut once its folder is on disk. Not every system can do that.
    with suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _replace(source: Path, target: Path) -> None:
    """Windows refuses while another program reads the target, so that gets ten seconds."""
    for _ in range(100 if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(0.1)
    source.replace(target)


def append(path: Path, content: bytes) -> int:
    """Add to the file's end, on disk, and return its new length."""
    try:
        return _write(path, "ab", content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def _write(path: Path, mode: str, content: bytes) -> int:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        return file.tell()


def remove_partial_files(folder: Path) -> None:
    """What a killed `write_atomically` left."""
    for path in folder.glob(".*.partial"):
        path.unlink(missing_ok=True)


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Create `folder` and keep other processes out. The lock dies with its holder."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        # Where the file system has no locks, filelock falls back on one that can go stale.
        raise ValueError(
            f"{folder} is in use by another run. If that run is surely dead, delete the .lock there"
        ) from None
    with held:
        yield
