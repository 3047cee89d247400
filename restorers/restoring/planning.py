"""Which file becomes which. Whatever would be overwritten is found before any work is done."""

import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from attnzoo.suggest import unknown
from restorers.configs.fields import Source
from restorers.data.datasets import files_under
from restorers.data.formats import READ_ONLY_SUFFIXES
from restorers.data.images import SUFFIXES
from restorers.data.matching import pair_views
from restorers.terminal import note

_READ = SUFFIXES | READ_ONLY_SUFFIXES


@dataclass(frozen=True)
class FileJob:
    source: Path
    target: Path
    comparison: Path | None
    right: Path | None = None  # the other view of a dual-pixel camera

    @property
    def outputs(self) -> list[Path]:
        return [self.target, self.comparison] if self.comparison else [self.target]


def plan_files(
    inputs: Sequence[Source], output: Source, format: str | None, compare: bool
) -> list[FileJob]:
    if not all(map(os.fspath, [*inputs, output])) or not inputs:
        raise ValueError("name at least one input, and an output")
    sources = list(dict.fromkeys(Path(each).expanduser() for each in inputs))
    for source in sources:
        if not source.exists():
            raise ValueError(f"no such image or folder: {source}")
    suffix = f".{format.lower().lstrip('.')}" if format else None
    if suffix and suffix not in SUFFIXES:
        raise unknown("format", suffix[1:], sorted(each[1:] for each in SUFFIXES))
    out = Path(output).expanduser()
    one_file = len(sources) == 1 and not sources[0].is_dir()
    is_folder = out.is_dir() or os.fspath(output).endswith(("/", os.sep))
    if one_file and out.suffix and not is_folder:
        if out.suffix.lower() not in ([suffix] if suffix else SUFFIXES):
            allowed = suffix or ", ".join(sorted(SUFFIXES))
            raise ValueError(f"{out} must end in {allowed}, or in / if it is a folder")
        targets = {sources[0]: out}
    elif out.is_file() or (out.suffix.lower() in _READ and not is_folder):
        raise ValueError(f"the output must be a folder, but {out} names a file")
    else:
        targets = _renamed(_places(sources, out), suffix)
    jobs = [
        FileJob(source, target, target.with_stem(f"{target.stem}.compare") if compare else None)
        for source, target in targets.items()
    ]
    _refuse_clashes(jobs)
    return jobs


def with_right_views(jobs: list[FileJob], inputs: Sequence[Source], right: Source) -> list[FileJob]:
    """Two files are a pair; in two folders, the names say which files are."""
    left, right = Path(inputs[0]).expanduser(), Path(right).expanduser()
    if not right.exists():
        raise ValueError(f"no such image or folder: {right}")
    if len(inputs) > 1 or left.is_dir() != right.is_dir() or left.samefile(right):
        raise ValueError("with --right, name two files or two folders: one for each view")
    partners = {left: right}
    if right.is_dir():
        files = [file for file in files_under(right) if file.suffix.lower() in _READ]
        partners = dict(pair_views([job.source for job in jobs], files, (left, right)))
    jobs = [replace(job, right=partners[job.source]) for job in jobs]
    _refuse_clashes(jobs)
    return jobs


def _places(sources: list[Path], out: Path) -> dict[Path, Path]:
    places: dict[Path, Path] = {}
    passed_over = []
    for source in sources:
        if not source.is_dir():
            places[source] = out / source.name
            continue
        if out.exists() and out.samefile(source):
            raise ValueError(f"the output {out} is the input: name another folder")
        folder = out / source.resolve().name if len(sources) > 1 else out
        results = out.resolve() if out.resolve().is_relative_to(source.resolve()) else None
        for file in files_under(source):
            if results and file.parent.resolve().is_relative_to(results):
                continue  # what an earlier call wrote
            if file.suffix.lower() in _READ:
                places[file] = folder / file.relative_to(source)
            else:
                passed_over.append(file)
    kinds = ", ".join(sorted({file.suffix.lower() or file.name for file in passed_over}))
    if not places:
        folders, found = ", ".join(map(str, sources)), f"found {kinds}; " if kinds else ""
        raise ValueError(f"no images in {folders} ({found}looked for {', '.join(sorted(_READ))})")
    if passed_over:
        note(f"Files of other kinds are passed over: {len(passed_over)} ({kinds})")
    return places


def _renamed(places: dict[Path, Path], suffix: str | None) -> dict[Path, Path]:
    """As PNG, `a.jpg` becomes `a.png`, or `a.jpg.png` if another file wants that name too."""
    wanted = {
        source: place.with_suffix(suffix or ".png")
        if place.suffix.lower() not in ([suffix] if suffix else SUFFIXES)
        else place
        for source, place in places.items()
    }
    claims = Counter(map(_folded, wanted.values()))
    return {
        source: places[source].with_name(places[source].name + target.suffix)
        if claims[_folded(target)] > 1 and target != places[source]
        else target
        for source, target in wanted.items()
    }


def _folded(path: Path) -> str:
    """Names that are one file on macOS or Windows."""
    return unicodedata.normalize("NFC", str(path)).casefold()


def _refuse_clashes(jobs: list[FileJob]) -> None:
    files = (file for job in jobs for file in (job.source, job.right))
    inputs = {_identity(file): file for file in files if file and file.exists()}
    claimed: dict[str, Path] = {}
    for job in jobs:
        for path in job.outputs:
            if os.path.exists(path) and _identity(path) in inputs:
                raise ValueError(f"the output {path} is the input {inputs[_identity(path)]}")
            other = claimed.setdefault(_folded(path), job.source)
            if other != job.source:
                raise ValueError(f"{other} and {job.source} would both be written to {path}")


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
