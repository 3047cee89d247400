"""Finds degraded images in a dataset that is meant to be ground truth alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from restorers.data.matching import FILES, FOLDERS, bare, role

# Unlike `rain`, `low` or `clear`, these words seldom say what a picture shows.
_SURE = {
    "input": r"(.*[_ .-])?((noisy|degraded|blurry|blurred).*|(lq|lr|lrbic?)x?\d*([_ .-].*)?)",
    "target": r"(.*[_ .-])?(gt|hr|ground[_ -]?truth|norain)\d*([_ .-].*)?",
}
_INPUTS = r"(?i)x\d|inputs?"  # as a subfolder's whole name


def first_degraded(folder: Path, files: Sequence[Path]) -> Path | None:
    places = defaultdict(list)
    for file in files:
        places[file.parent].append(file)
    return next(chain(_folders(folder, places), *map(_files, places.values())), None)


def _kind(folder: Path) -> str | None:
    return role(folder.name, _SURE) or role(folder.name, FOLDERS)


def _folders(top: Path, places: dict[Path, list[Path]]) -> Iterator[Path]:
    named = top.parent if re.fullmatch(r"[xX]\d", top.name) else top
    beside = map(_kind, named.parent.glob("*/"))
    if _kind(named) == "input" and (role(named.name, _SURE) or "target" in beside):
        yield named
    pictures: dict[Path, Counter[str]] = defaultdict(Counter)  # those under each folder
    for place, files in places.items():
        numbers = [re.sub(r"\D", "", bare(file.stem)) or bare(file.stem) for file in files]
        for above in (place, *place.parents):
            pictures[above].update(numbers)
    kinds = {path: _kind(path) for path in sorted(pictures) if top in path.parents}
    truths = {path.parent: path.name for path in kinds if kinds[path] == "target"}
    for path in (path for path in kinds if kinds[path] != "target"):
        kind, truth = kinds[path], truths.get(path.parent, "")
        # `rain` may be a subject, and `OST` beside `DF2K_HR` another dataset.
        again = sum(pictures[top][number] > count for number, count in pictures[path].items())
        paired = (kind and truth) or ((kind or truth) and 2 * again > len(pictures[path]))
        if paired or truth.isalnum() or role(path.name, _SURE) or re.fullmatch(_INPUTS, path.name):
            yield path
    yield from (places[place][0] for place in sorted(truths.keys() & places.keys()))


def _files(files: list[Path]) -> Iterator[Path]:
    """Of one folder. A mark counts if it is common there, or alone tells two files apart."""
    sure = {file: kind for file in files if (kind := role(file.stem, _SURE))}
    kinds = {file: sure.get(file) or role(file.stem, FILES | {"x": r".+x\d"}) for file in files}
    twins = Counter(name for name, _ in {(bare(file.stem), kinds[file]) for file in files})
    marked = {bare(file.stem) for file in files if file in sure or twins[bare(file.stem)] > 1}
    # Among other names, one `porsche_gt`, or one `low_tide` with its `high_tide`, is chance.
    weak = all(kind == "target" and twins[bare(file.stem)] == 1 for file, kind in sure.items())
    if weak and len(marked) == 1 and not all(min(marked) in name for name in twins):
        return
    for file in sorted(files, key=lambda file: kinds[file] is None):
        if kinds[file] != "target" and (10 * len(sure) >= len(files) or twins[bare(file.stem)] > 1):
            yield file
