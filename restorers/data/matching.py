"""Which degraded file belongs to which ground truth. Names decide, never the order of a listing."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

INPUT_WORDS = "input|source|degraded|lq|lr|low|noisy|blur|blurry|blurred|rain|rainy|haze|hazy"
TARGET_WORDS = "target|gt|groundtruth|original|hq|hr|high|clean|clear|sharp|norain"

_ROLE = re.compile(
    rf"^({INPUT_WORDS}|{TARGET_WORDS})[_ -]|([_ -]({INPUT_WORDS}|{TARGET_WORDS}|l|r))?(_?x\d)?$"
)
_FARTHEST_FRAME = 2  # in all 500 of DPDD's pairs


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
        by_bare_name[place, _bare(stem)].append(target)
    names = [_name(path, roots[0]) for path in inputs]
    if not any(place for place, _ in by_name):  # RESIDE splits its inputs into parts
        names = [("", stem) for _, stem in names]
    found = [by_name.get(name) or by_bare_name.get((name[0], _bare(name[1]))) for name in names]
    # Or `a_2`, whose ground truth is missing, would take the one that is `a`'s.
    taken = {target for candidates in found for target in candidates or ()}
    matched, unmatched = [], []
    for path, (place, stem), candidates in zip(inputs, names, found, strict=True):
        beginnings = [stem[: gap.start()] for gap in re.finditer(r"[_ -]", stem)]
        while beginnings and not candidates:
            others = by_bare_name.get((place, beginnings.pop()), ())
            candidates = [target for target in others if target not in taken]
        if not candidates:
            unmatched.append(path)
        elif len(candidates) > 1:
            raise ValueError(f"{path} could belong to {candidates[0]} or to {candidates[1]}")
        else:
            matched += candidates
    if unmatched:
        raise ValueError(f"nothing in {roots[1]} matches the name of {some(unmatched)}")
    return matched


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
    matched: dict[Path, Path] = {}
    waiting: Path | None = None
    sources = set(inputs)
    for path in sorted(frames, key=frames.__getitem__):
        if waiting is None:
            waiting = path
            continue
        (series, number), (next_series, next_number) = frames[waiting], frames[path]
        apart = series != next_series or next_number - number > _FARTHEST_FRAME
        if apart or (waiting in sources) == (path in sources):
            break
        matched |= {waiting: path, path: waiting}
        waiting = None
    if waiting:
        raise ValueError(f"{waiting} has no partner of its name, nor one a frame or two from it")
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


def _bare(stem: str) -> str:
    return _ROLE.sub("", stem)


def _frame(path: Path) -> tuple[str, int]:
    found = re.fullmatch(r"(.*\D)(\d{4})", _bare(path.stem.casefold()))
    return (found[1], int(found[2])) if found else ("", -1)
