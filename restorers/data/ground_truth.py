"""Keeps degraded images out of a dataset that is meant to be ground truth alone."""

import re
from collections import defaultdict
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


def check_ground_truth(folder: Path, files: Sequence[Path]) -> None:
    places = defaultdict(list)
    for file in files:
        places[file.parent].append(file)
    for path in chain(_suspect_folders(folder, places), *map(_suspect_files, places.values())):
        raise ValueError(
            f"{path} looks like degraded inputs, but this task makes its own: name a folder of "
            "ground truth alone, or use the task `pairs`. If it is ground truth, rename it or "
            "what lies beside it"
        )


def _suspect_folders(folder: Path, places: dict[Path, list[Path]]) -> Iterator[Path]:
    def kind(path: Path) -> str | None:
        return role(path.name, _SURE) or role(path.name, FOLDERS)

    named = folder.parent if re.fullmatch(r"[xX]\d", folder.name) else folder
    beside = map(kind, named.parent.glob("*/"))
    if kind(named) == "input" and (role(named.name, _SURE) or "target" in beside):
        yield named
    inner = {each for place in places for each in (place, *place.parents) if folder in each.parents}
    split = {each.parent for each in inner if kind(each) == "target"}
    for path in sorted(each for each in inner if kind(each) != "target"):
        if path.parent in split or role(path.name, _SURE) or re.fullmatch(_INPUTS, path.name):
            yield path
        elif kind(path) == "input":  # `rain` is a subject, unless its pictures come again
            numbers: dict[bool, set[str]] = {True: set(), False: set()}
            for file in chain(*places.values()):
                numbers[path in file.parents].add(re.sub(r"\D", "", file.stem) or bare(file.stem))
            if numbers[True] <= numbers[False]:
                yield path
    yield from (places[place][0] for place in sorted(split & places.keys()))


def _suspect_files(files: list[Path]) -> Iterator[Path]:
    """Of one folder. A mark counts if it is common there, or alone tells two files apart."""
    sure = {file: role(file.stem, _SURE) for file in files}
    common = 10 * sum(map(bool, sure.values())) >= len(files)
    kinds = {file: sure[file] or role(file.stem, FILES | {"shrunk": r".+x\d"}) for file in files}
    twins = defaultdict(set)
    for file in files:
        twins[bare(file.stem)].add(kinds[file])
    for file in sorted(files, key=lambda file: kinds[file] is None):
        if kinds[file] != "target" and (common or len(twins[bare(file.stem)]) > 1):
            yield file
