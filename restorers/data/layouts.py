"""Finds the inputs and ground truth of pairs, in the layouts that public datasets come in."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from restorers.configs.fields import PAIR_MARK
from restorers.data.datasets import PHOTOS, Dataset, Split, files_under, locate, visible
from restorers.data.images import SUFFIXES
from restorers.data.matching import FILES, FOLDERS, match, match_frames, pair_views, role, some
from restorers.data.toy_pairs import TOY_PAIRS, toy_pairs
from restorers.terminal import note

_SPLITS = {
    "train": "train(ing)?(set|data)?|our485",
    "val": "val(id(ation)?)?(set|data)?",
    "test": r"test(ing)?(set|data)?|eval\d*",
}
_TRIED = {"train": ["train"], "val": ["val", "test"], "test": ["test", "val"]}


@dataclass(frozen=True)
class _Side:
    """The files of one role in one place."""

    role: str
    folder: Path
    files: tuple[Path, ...] = ()


def holds_pairs(source: str, scale: int) -> bool:
    if PAIR_MARK in source or source in PHOTOS:
        return PAIR_MARK in source.removeprefix(PAIR_MARK)
    return any(side.role != "target" for side in _sides(_root(source), scale))


def find_pairs(
    source: str, split: Split, scale: int = 1, defocus: bool = False, dual: bool = False
) -> Dataset:
    """`source` holds both sides, or is `INPUTS::TARGETS`, or `LEFT::RIGHT::TARGETS`."""
    roles = ["left", "right", "target"] if dual else ["input", "target"]
    if PAIR_MARK in source:
        scenes = [_named_sides(source, roles)]
        root = scenes[0][0].folder
    elif source in PHOTOS:
        raise ValueError(
            f"{source} holds ground truth alone, but this task needs pairs: "
            "give both `data` and `test_data`, which may be []"
        )
    else:
        root = _root(source)
        scenes = list(_scenes(_in_split(_sides(root, scale), root, split), roles, root, scale))
    targets: list[Path] = []
    inputs: list[tuple[Path, ...]] = []
    for first, *others, target in scenes:
        roots = (first.folder, target.folder)
        found = (match_frames if defocus else match)(first.files, target.files, roots)
        if spare := sorted(set(target.files) - set(found)):
            problem = f"nothing in {first.folder} matches the name of {some(spare)}"
            if split != "train":  # a score on part of a dataset would mislead
                raise ValueError(problem)
            note(f"Left out, since {problem}")
        targets += found
        if dual:
            inputs += pair_views(first.files, others[0].files, (first.folder, others[0].folder))
        else:
            inputs += [(path,) for path in first.files]
    folder = scenes[0][0].folder if len(scenes) == 1 else root
    dataset = Dataset(root.name, folder, tuple(targets), tuple(inputs))
    target_folder = scenes[0][-1].folder
    if defocus and split != "train" and _split_of(target_folder, root) in (None, "test"):
        return replace(dataset, parts=_indoor_or_outdoor(targets, target_folder, root))
    return dataset


def _root(source: str) -> Path:
    return toy_pairs(source) if source in TOY_PAIRS else locate(source)


def _named_sides(source: str, roles: list[str]) -> list[_Side]:
    folders = [locate(part) for part in source.split(PAIR_MARK)]
    if len(folders) != len(roles) or not all(folder.is_dir() for folder in folders):
        raise ValueError(f"expected the folders {PAIR_MARK.join(roles)}, but got {source}")
    if len(set(folders)) < len(folders):
        raise ValueError(f"{source} names one folder twice")
    if [role(folder.name, FOLDERS) for folder in folders] == roles[::-1]:
        order = PAIR_MARK.join(roles)
        raise ValueError(f"{source} has the ground truth first: write {order}, or rename them")
    return [_filled(_Side(*each), folders) for each in zip(roles, folders, strict=True)]


def _filled(side: _Side, others: Sequence[Path] = ()) -> _Side:
    inner = [other for other in others if side.folder in other.parents]
    files = side.files or tuple(
        path
        for path in files_under(side.folder)
        if path.suffix.lower() in SUFFIXES and not any(map(path.is_relative_to, inner))
    )
    if not files:
        raise ValueError(f"no images in {side.folder}")
    return replace(side, files=files)


def _sides(folder: Path, scale: int) -> Iterator[_Side]:
    """Folders whose names give their role, at any depth, and files whose names do."""
    marked = defaultdict(list)
    for path in visible(folder) if folder.is_dir() else ():
        if not path.is_dir():
            if path.suffix.lower() in SUFFIXES and (kind := role(path.stem, FILES)):
                marked[kind].append(path)
        elif (kind := role(path.name, FOLDERS)) is None:
            if not folder.resolve().is_relative_to(path.resolve()):  # a link back up
                yield from _sides(path, scale)
        elif kind != "input":
            yield _Side(kind, path)
        elif re.search(r"_[lr]$", folder.name):  # DPDD's test_l/source
            yield _Side("left" if folder.name.endswith("l") else "right", path)
        else:
            scaled = [each for each in visible(path) if re.fullmatch(r"[xX]\d", each.name)]
            for each in scaled or [path]:
                if re.findall(r"[xX](\d)", each.name) in ([], [str(scale)]):
                    yield _Side(kind, each)
    if len(marked) == len(FILES):
        yield from (_Side(kind, folder, tuple(files)) for kind, files in marked.items())


def _split_of(folder: Path, root: Path) -> str | None:
    inner = folder.relative_to(root).as_posix() if folder.is_relative_to(root) else ""
    return next(filter(None, (role(word, _SPLITS) for word in re.split("[/_ -]", inner))), None)


def _in_split(found: Iterator[_Side], root: Path, split: Split) -> list[_Side]:
    splits = defaultdict(list)
    for side in found:
        splits[_split_of(side.folder, root)].append(side)
    chosen = next((splits[name] for name in (*_TRIED[split], None) if name in splits), [])
    if splits and not chosen:
        raise ValueError(f"{root} has no {split} folder, only {', '.join(map(str, splits))}")
    return chosen


def _scenes(sides: list[_Side], roles: list[str], root: Path, scale: int) -> Iterator[list[_Side]]:
    """A side of each role; several times over where, as in GoPro, each scene has its folder."""
    groups = defaultdict(list)
    several = sum(side.role == "target" for side in sides) > 1
    for side in sides:
        place = side.folder if side.files else side.folder.parent
        groups[place if several else root].append(side)
    for place, group in (groups or {root: []}).items():
        for kind in roles:
            if len(choices := [side.folder for side in group if side.role == kind]) != 1:
                found = f"several, {some(choices)}" if choices else "none"
                wanted = f"×{scale} {kind}" if scale > 1 and kind == "input" else kind
                raise ValueError(
                    f"{place} should hold one folder of {wanted} images, but has {found}: call the "
                    f"folders {' and '.join(roles)}, or give their paths as {PAIR_MARK.join(roles)}"
                )
        yield [_filled(side) for kind in roles for side in group if side.role == kind]


def _indoor_or_outdoor(targets: list[Path], folder: Path, root: Path) -> tuple[str, ...]:
    """From Restormer's two lists, which count the images from 1, in their natural order."""
    above = [each for each in folder.parents if each.is_relative_to(root)] or [folder.parent]
    place = next((each for each in above if (each / "indoor_labels.npy").exists()), None)
    if place is None:
        note(f"{root} has no indoor_labels.npy, so its scenes are only scored together")
        return ()
    labels = []
    for scene in ("indoor", "outdoor"):
        file = place / f"{scene}_labels.npy"
        try:
            labels += [(int(number), scene) for number in np.load(file).ravel()]
        except (ValueError, EOFError) as error:
            raise ValueError(f"{file} is not a NumPy list of numbers") from error
    ordered = sorted(set(targets), key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(20), str(p)))
    if [number for number, _ in sorted(labels)] != list(range(1, len(ordered) + 1)):
        raise ValueError(
            f"the indoor and outdoor labels in {place} must count each of the {len(ordered)} "
            f"images in {folder} once, from 1"
        )
    scenes = {path: scene for path, (_, scene) in zip(ordered, sorted(labels), strict=True)}
    return tuple(scenes[path] for path in targets)
