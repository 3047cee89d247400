"""Which files are degraded, and whose ground truth is which. Names decide, never their order."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

_INPUT = "input|source|degraded|lq|lr|low|noisy|blur|blurry|blurred|rain|rainy|haze|hazy"
_TARGET = "target|gt|groundtruth|original|hq|hr|high|clean|clear|sharp|norain"
FOLDERS = {
    "left": r"inputl(_crops)?|left",
    "right": r"inputr(_crops)?|right",
    "input": rf"({_INPUT}|synthetic|inputc)s?(_crops)?|(.*[_ -])?(lq|lr|lrbic)(x\d)?([_ -].*)?",
    "target": rf"({_TARGET})s?(_crops)?|.*[_ -](hr|gt)",
}
FILES = {  # SIDD's marks are in the middle, PolyU's are `real` and `mean`, RealSR's `LR4`
    "input": rf"({_INPUT})[_ -].+|.+[_ -]({_INPUT}|real|lr\d|noisy[_ -].+)",
    "target": rf"({_TARGET})[_ -].+|.+[_ -]({_TARGET}|mean|gt[_ -].+)",
}
_MARKS = re.compile(
    rf"^({_INPUT}|{_TARGET})[_ -]|[_ -](noisy|gt)(?=[_ -])"
    rf"|([_ -]({_INPUT}|{_TARGET}|real|mean|lr\d|l|r))?(_?x\d)?$"
)
_FARTHEST_FRAME = 2  # in all 500 of DPDD's pairs


def role(name: str, patterns: dict[str, str]) -> str | None:
    return next((key for key, it in patterns.items() if re.fullmatch(it, name.lower())), None)


def bare(stem: str) -> str:
    return _MARKS.sub("", stem.casefold())


def match(inputs: Sequence[Path], targets: Sequence[Path], roots: tuple[Path, Path]) -> list[Path]:
    """The ground truth of each input. Where the ground truth has subfolders, those must agree too.

    That has the input's name; else the same name but for marks such as `x4`, `_LR` and `rain-`;
    else the name that the input's begins with, as `0001` for `0001_0.8_0.2`.
    """
    by_name: dict[tuple[str, str], list[Path]] = defaultdict(list)
    by_bare_name: dict[tuple[str, str], list[Path]] = defaultdict(list)
    for target in targets:
        place, stem = _name(target, roots[1])
        by_name[place, stem].append(target)
        by_bare_name[place, bare(stem)].append(target)
    names = [_name(path, roots[0]) for path in inputs]
    if not any(place for place, _ in by_name):  # RESIDE splits its inputs into parts
        names = [("", stem) for _, stem in names]
    found = [by_name.get(name) or by_bare_name.get((name[0], bare(name[1]))) for name in names]
    # Or `a_2`, whose ground truth is missing, would take the one that is `a`'s.
    taken = {target for candidates in found for target in candidates or ()}
    matched = {}
    for path, (place, stem), candidates in zip(inputs, names, found, strict=True):
        beginnings = [stem[: gap.start()] for gap in re.finditer(r"[_ -]", stem)]
        while beginnings and not candidates:
            others = by_bare_name.get((place, beginnings.pop()), ())
            candidates = [target for target in others if target not in taken]
        if candidates and candidates[1:]:
            raise ValueError(f"{path} could belong to {candidates[0]} or to {candidates[1]}")
        matched[path] = candidates or []
    if unmatched := [path for path in inputs if not matched[path]]:
        raise ValueError(f"nothing in {roots[1]} matches the name of {some(unmatched)}")
    return [matched[path][0] for path in inputs]


def match_frames(
    inputs: Sequence[Path], targets: Sequence[Path], roots: tuple[Path, Path]
) -> list[Path]:
    """As `match`, unless the files keep a camera's numbers, so that no name is on both sides.

    In DPDD, 1P0A0917 is blurred, and 1P0A0916, the frame beside it, is its ground truth.
    """
    frames = {path: _frame(path) for path in (*inputs, *targets)}
    theirs = {frames[path] for path in targets}
    if any(number < 0 for _, number in frames.values()) or theirs & {frames[p] for p in inputs}:
        return match(inputs, targets, roots)
    ordered, sources = sorted(frames, key=frames.__getitem__), set(inputs)
    matched: dict[Path, Path] = {}
    for path, other in zip_longest(ordered[::2], ordered[1::2]):
        (series, number), (its_series, its_number) = frames[path], frames.get(other, ("", 0))
        apart = series != its_series or its_number - number > _FARTHEST_FRAME
        if apart or (path in sources) == (other in sources):
            raise ValueError(f"{path} has no partner of its name, nor one a frame or two from it")
        matched |= {path: other, other: path}
    return [matched[path] for path in inputs]


def pair_views(
    left: Sequence[Path], right: Sequence[Path], roots: tuple[Path, Path]
) -> list[tuple[Path, Path]]:
    """Each left view with its right one: `a_L.png` with `a_R.png`, or two files of one name."""
    partners = match(left, right, roots)
    if spare := sorted(set(right) - set(partners)):
        raise ValueError(f"nothing in {roots[0]} matches the name of {some(spare)}")
    return list(zip(left, partners, strict=True))


def some(paths: Sequence[Path]) -> str:
    more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return ", ".join(map(str, paths[:3])) + more


def _name(path: Path, root: Path) -> tuple[str, str]:
    """Folded, since macOS and Windows respell accents and ignore letter case."""
    inner = path.relative_to(root).with_suffix("").as_posix()
    place, _, stem = unicodedata.normalize("NFC", inner).casefold().rpartition("/")
    return place, stem


def _frame(path: Path) -> tuple[str, int]:
    found = re.fullmatch(r"(.*\D)(\d{4})", bare(path.stem))
    return (found[1], int(found[2])) if found else ("", -1)
