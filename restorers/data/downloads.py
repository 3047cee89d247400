"""`restorers.download`: public datasets into the data root, whole or not at all."""

import logging
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import pooch
import requests
from rich.progress import Progress

from attnzoo.folders import data_root
from attnzoo.suggest import unknown
from restorers.configs.fields import Source, listed
from restorers.data.catalogue import DATASETS, Part, how_to_get, public_name
from restorers.data.datasets import is_here
from restorers.files import exclusive
from restorers.terminal import note, progress_bars

LARGEST_FILE = 256 * 2**20  # the datasets' largest images have about 10 MB
_WORK = ".downloads"
_CHUNK = 2**20
_DAMAGED = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, ValueError)


def download(names: str | Sequence[str], *, mirror: Source | None = None) -> dict[str, Path]:
    """Fetch the public datasets that the data root lacks, and return each one's folder.

    One that fails doesn't stop the others. The error at the end names each failure.

    Args:
        names: Such as "Set5" or "DIV2K".
        mirror: An address or a folder that has the same archives, under the same file names.
    """
    root = data_root()
    folders = {name: root / name for name in map(_known, listed(names))}
    missing = [name for name in folders if not is_here(name)]
    for name in missing:
        if DATASETS[name].by_hand:
            raise ValueError(f"{name} can't be downloaded: {how_to_get(name)} ({root})")
    if not missing:
        return folders
    work, failures = root / _WORK, {}
    with exclusive(work):
        for position, name in enumerate(missing):
            try:
                archives = {part: _archive(part, mirror, work) for part in DATASETS[name].parts}
                _unpack(archives, work / name, folders[name])
            except ValueError as error:
                failures[name] = f"{name}: {error}. {_other_ways(name, folders[name])}"
                continue
            # An archive outlives a failure, so that the next try doesn't fetch it again.
            undone = (*failures, *missing[position + 1 :])
            wanted = {part.url for other in undone for part in DATASETS[other].parts}
            for part in archives:
                if part.url not in wanted:
                    (work / part.file_name).unlink(missing_ok=True)
    if failures:
        ready = ", ".join(name for name in folders if name not in failures)
        raise ValueError(" ".join(failures.values()) + f" Ready: {ready}." * bool(ready))
    return folders


def _other_ways(name: str, folder: Path) -> str:
    elsewhere = DATASETS[name].elsewhere
    source = f"from {elsewhere}" if elsewhere else "another way"
    return (
        f"Get it {source} and put its ground truth in {folder}, "
        "or pass --mirror with a folder that has the archive."
    )


def _known(name: str) -> str:
    if (known := public_name(name)) is None:
        raise unknown("public dataset", name, DATASETS)
    return known


def _archive(part: Part, mirror: Source | None, work: Path) -> Path:
    if mirror is not None and not re.match("https?://", str(mirror)):
        if not (file := Path(mirror).expanduser() / part.file_name).is_file():
            raise ValueError(f"there is no {file}")
        return file
    url = part.url if mirror is None else f"{str(mirror).rstrip('/')}/{part.file_name}"
    if not (work / part.file_name).exists():
        for left_by_a_kill in work.glob("tmp*"):
            left_by_a_kill.unlink()
        note(f"Downloading {url}")
    pooch.get_logger().setLevel(logging.WARNING)
    with progress_bars() as bars:
        downloader = pooch.HTTPDownloader(_Megabytes(bars), chunk_size=_CHUNK)
        try:
            return Path(pooch.retrieve(url, None, part.file_name, work, downloader=downloader))
        except requests.RequestException as error:
            raise ValueError(f"could not download {url}: {error}") from error


@dataclass
class _Megabytes:
    """Our progress bar, with the methods that pooch calls on tqdm's."""

    bars: Progress
    total: int = 0

    def __post_init__(self) -> None:
        self._task = self.bars.add_task("MB", total=None)

    def update(self, size: int) -> None:
        self.bars.update(self._task, advance=size / _CHUNK, total=self.total / _CHUNK or None)

    def reset(self) -> None:
        self.bars.reset(self._task)

    def close(self) -> None:
        self.bars.remove_task(self._task)


def _unpack(archives: dict[Part, Path], staging: Path, folder: Path) -> None:
    shutil.rmtree(staging, ignore_errors=True)
    try:
        for part, archive in archives.items():
            try:
                _copy_images(part, archive, staging / part.folder)
            except _DAMAGED as error:
                if archive.parent == staging.parent.resolve():
                    archive.unlink()
                raise ValueError(f"{archive.name} is not the archive expected: {error}") from error
        if folder.exists():
            folder.rmdir()
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _copy_images(part: Part, archive: Path, folder: Path) -> None:
    """Only the bytes and plain names of regular files are used, so nothing lands elsewhere."""
    if part.md5 and (md5 := pooch.file_hash(str(archive), "md5")) != part.md5:
        raise ValueError(f"its MD5 is {md5}, not {part.md5}")
    folder.mkdir(parents=True, exist_ok=True)
    copied: set[str] = set()
    for path, size, opened in _regular_files(archive):
        name = path.rpartition("/")[2]
        if not (re.search(f"(^|/){part.pattern}$", path) and re.fullmatch(r"\w[\w .-]*", name)):
            continue
        if size > LARGEST_FILE:
            raise ValueError(f"{name} is larger than {LARGEST_FILE // 2**20} MB")
        if name in copied or len(copied) == part.count:
            raise ValueError(f"it has more images than the dataset's {part.count}")
        with opened() as source, (folder / name).open("wb") as target:
            shutil.copyfileobj(source, target)
        copied.add(name)
    if len(copied) < part.count:
        raise ValueError(f"it has {len(copied)} of the dataset's {part.count} images")


def _regular_files(archive: Path) -> Iterator[tuple[str, int, Callable[[], IO[bytes] | Any]]]:
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                yield entry.filename, entry.file_size, partial(zipped.open, entry)
    else:
        with tarfile.open(archive) as tar:
            for member in filter(tarfile.TarInfo.isfile, tar):
                yield member.name, member.size, partial(tar.extractfile, member)
