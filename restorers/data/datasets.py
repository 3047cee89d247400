"""From what a user types after `--data` to a list of image files."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Literal

from attnzoo.folders import data_root
from attnzoo.suggest import unknown
from restorers.configs.fields import PAIR_MARK, Source
from restorers.data.catalogue import how_to_get, public_name
from restorers.data.ground_truth import first_degraded
from restorers.data.images import SUFFIXES
from restorers.data.matching import FOLDERS, role

Split = Literal["train", "val", "test"]

# These are inside scikit-image's wheel, unlike most of its samples, so they need no download.
PHOTOS = {
    "photos-train": (
        "brick.png",
        "camera.png",
        "coins.png",
        "ihc.png",
        "motorcycle_left.png",
        "motorcycle_right.png",
        "rocket.jpg",
    ),
    "photos-test": ("astronaut.png", "chelsea.png", "coffee.png"),
}

_GROUND_TRUTH = re.compile(r"(^|[_ -])(hr|gt|original)$", re.IGNORECASE)
_DEGRADED = re.compile(r"(^|[_ -])(lq|lr|lrbic?)(x\d)?($|[_ -])|^(x\d|inputs?)$", re.IGNORECASE)


@dataclass(frozen=True)
class Dataset:
    name: str
    folder: Path
    files: tuple[Path, ...]
    """The ground truth."""
    inputs: tuple[tuple[Path, ...], ...] = ()
    """For pairs, each image's input or its two views. They lie under `folder`."""
    parts: tuple[str, ...] = ()
    """Where parts of the dataset are scored apart too, the one that each image is in."""


def readable(name: str) -> str:
    """A name that every output can hold: a byte that is not UTF-8 is spelt out, as `\\xe9`."""
    return re.sub("[\ud800-\udfff]", lambda byte: f"\\x{ord(byte[0]) % 256:02x}", name)


def is_here(name: str) -> bool:
    """Whether the data root has a folder of this name with anything in it."""
    return any((data_root() / name).glob("*"))


def find_datasets(
    sources: Source | Sequence[Source],
    split: Split = "test",
    find: Callable[[str, Split], Dataset] | None = None,
) -> list[Dataset]:
    """Each source is a folder, one image, a dataset under the data root, or one of `PHOTOS`."""
    sources = [sources] if isinstance(sources, str | os.PathLike) else sources
    datasets = [(find or find_ground_truth)(os.fspath(source), split) for source in sources]
    names = [found.name for found in datasets]
    return [
        replace(found, name=readable(found.name if names.count(found.name) == 1 else str(source)))
        for source, found in dict(zip(sources, datasets, strict=True)).items()
    ]


def find_ground_truth(source: str, split: Split) -> Dataset:
    """`::FOLDER` names no inputs, and so vouches for files whose names look degraded."""
    name = source.removeprefix(PAIR_MARK)
    if PAIR_MARK in name and not os.path.exists(name):
        raise ValueError(f"{source} names pairs, but this task makes its own inputs: use pairs")
    if name in PHOTOS:
        folder = Path(str(resources.files("skimage"))) / "data"
        return Dataset(name, folder, tuple(folder / file for file in PHOTOS[name]))
    found = _images_at(locate(name), split)
    if name == source and (suspect := first_degraded(found.folder, found.files)):
        raise ValueError(
            f"{suspect} looks like degraded inputs, but this task makes its own: name a folder of "
            f"ground truth alone, or use the task `pairs`. If it is ground truth, give the dataset "
            f"as {PAIR_MARK}{source}"
        )
    return found


def _images_at(path: Path, split: Split) -> Dataset:
    if path.is_file():
        return Dataset(path.name, path.parent, (path,))
    folder = _ground_truth_in(path, split)
    images = (file for file in files_under(folder) if file.suffix.lower() in SUFFIXES)
    files = sorted(images, key=Path.as_posix)
    if any(_GROUND_TRUTH.search(file.stem) for file in files):  # img_HR.png beside img_LR.png
        files = [file for file in files if not _DEGRADED.search(file.stem)]
    if not files:
        raise ValueError(f"no images in {folder} (looked for {', '.join(sorted(SUFFIXES))})")
    name = path.parent.name if _GROUND_TRUTH.fullmatch(path.name) else path.name
    return Dataset(name, folder, tuple(files))


def locate(source: str) -> Path:
    if not source:
        raise ValueError("the name of a dataset is empty")
    root = data_root()
    for path in (
        Path(os.path.expanduser(source)),
        root / source,
        root / (public_name(source) or source),
    ):
        if os.path.exists(path):
            return Path(os.path.abspath(path))
    if remedy := how_to_get(source):
        raise ValueError(f"{source} is not in the data root {root} (ATTNZOO_DATA): {remedy}")
    if len(Path(source).parts) > 1:
        raise ValueError(f"no such folder or image: {source}")
    known = [*PHOTOS, *(path.name for path in visible(root))] if root.is_dir() else list(PHOTOS)
    raise ValueError(
        f"{source} is neither a folder here nor in the data root {root} (ATTNZOO_DATA): "
        f"{unknown('dataset', source, known)}"
    )


def _ground_truth_in(folder: Path, split: Split) -> Path:
    """`Set5/HR` for `Set5`, and `DIV2K/DIV2K_train_HR` when training on `DIV2K`."""
    entries = visible(folder)
    targets = [path for path in entries if path.is_dir() and _GROUND_TRUTH.search(path.name)]
    if not targets or any(path.suffix.lower() in SUFFIXES for path in entries):
        return folder
    if [path.name.lower() for path in targets] == ["original"]:  # beside `clean`, it is the input
        targets = [path for path in entries if role(path.name, FOLDERS) == "target"]
    if len(targets) == 1:
        return targets[0]
    wanted = "train" if split == "train" else "val|test"
    matching = [path for path in targets if re.search(wanted, path.name, re.IGNORECASE)]
    if len(matching) != 1:
        choices = ", ".join(path.name for path in targets)
        raise ValueError(f"{folder} holds several datasets ({choices}): name one of them")
    return matching[0]


def files_under(folder: Path) -> Iterator[Path]:
    """At any depth, without hidden ones."""
    for path in visible(folder):
        if not path.is_dir():
            yield path
        elif not folder.resolve().is_relative_to(path.resolve()):  # a link back up
            yield from files_under(path)


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
