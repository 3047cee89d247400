"""Decoded pixels on disk, for datasets that are too large to hold in memory.

An entry is a line of JSON, the detail, then each image as upright strips, one after another. A
patch is then a few short reads, where whole rows would be ten times its size. No file stays open.
"""

import errno
import hashlib
import json
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from attnzoo.folders import cache_root
from restorers.data.decoding import Decoded, Decoding
from restorers.files import write_atomically

_FORMAT = 1  # also changes whenever decoding gives other pixels
_STRIP = 128
_SPARE_DISK = 2 * 2**30  # left free for the run's checkpoints
_LOCK_SECONDS = 300  # where the file system has no locks, a killed process leaves its own behind


class CacheError(OSError):
    """The cache, as against the image, is what failed."""


@dataclass(frozen=True)
class Entry:
    """Its name changes with the source file, so no entry is ever replaced under a live run."""

    source: Path
    decoding: Decoding
    file: Path

    @classmethod
    def of(cls, source: Path, decoding: Decoding) -> "Entry":
        status = source.stat()
        stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        name = hashlib.sha256(ascii((_FORMAT, str(source), stamp, decoding)).encode()).hexdigest()
        return cls(source, decoding, cache_root() / "pixels" / name[:2] / name[2:32])

    @property
    def is_written(self) -> bool:
        return self._read() is not None

    def open(self) -> Decoded:
        """Decodes the source only if no process has done so yet."""
        if found := self._read():
            return found
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            held = FileLock(self.file.with_name(".lock")).acquire(_LOCK_SECONDS)
        except Timeout as error:
            raise CacheError(errno.EBUSY, f"{error.lock_file} stays locked") from error
        except OSError as error:
            raise CacheError(error.errno, error.strerror) from error
        with held:
            return self._read() or self._write(self.decoding(self.source))

    def mend(self) -> None:
        """For a cache that was cleared while a run was using it."""
        if Entry.of(self.source, self.decoding).file.name != self.file.name:
            raise ValueError(f"{self.source} has changed, and its cached pixels are gone")
        self.open()

    def _read(self) -> Decoded | None:
        """None unless the entry is there, whole."""
        with suppress(OSError, ValueError), self.file.open("rb") as file:
            header = json.loads(file.readline())
            detail = np.frombuffer(file.read(4 * header["detail"]), np.float32)
            images, offset, dtype = [], file.tell(), np.dtype(header["dtype"])
            for height, width, channels in header["shapes"]:
                images.append(CachedImage(self, offset, (height, width, channels), dtype))
                offset += height * width * channels * dtype.itemsize
            if offset == os.fstat(file.fileno()).st_size:
                return Decoded(tuple(images), header["digest"], detail)
        return None

    def _write(self, decoded: Decoded) -> Decoded:
        images = [image[:, :] for image in decoded.images]
        header = {"digest": decoded.digest, "detail": len(decoded.detail)}
        header |= {"dtype": images[0].dtype.str, "shapes": [image.shape for image in images]}
        parts = [json.dumps(header).encode(), b"\n", decoded.detail.tobytes()]
        for image in images:
            parts += [image[:, x : x + _STRIP].tobytes() for x in range(0, image.shape[1], _STRIP)]
        try:
            if shutil.disk_usage(self.file.parent).free < sum(map(len, parts)) + _SPARE_DISK:
                raise OSError(errno.ENOSPC, "under 2 GB of its disk would be left")
            write_atomically(self.file, b"".join(parts))
        except OSError as error:
            raise CacheError(error.errno, error.strerror) from error
        return self._read() or decoded


@dataclass(frozen=True, slots=True)
class CachedImage:
    entry: Entry
    offset: int
    shape: tuple[int, int, int]
    dtype: np.dtype

    def __getitem__(self, where: tuple[slice, slice]) -> np.ndarray:
        try:
            return self._read(*where)
        except FileNotFoundError:
            self.entry.mend()
            return self._read(*where)

    def _read(self, rows: slice, columns: slice) -> np.ndarray:
        height, width, channels = self.shape
        (top, bottom, _), (left, right, _) = rows.indices(height), columns.indices(width)
        out = np.empty((bottom - top, right - left, channels), self.dtype)
        with open(self.entry.file, "rb", buffering=0) as file:
            for x in range(left - left % _STRIP, right, _STRIP):
                strip = np.empty((len(out), min(_STRIP, width - x), channels), self.dtype)
                pixels_before = x * height + top * strip.shape[1]
                file.seek(self.offset + pixels_before * channels * self.dtype.itemsize)
                if file.readinto(strip.data) != strip.nbytes:
                    raise ValueError(f"{self.entry.file} was cut short: start the run again")
                part = strip[:, max(left - x, 0) : right - x]
                out[:, max(x - left, 0) :][:, : part.shape[1]] = part
        return out
