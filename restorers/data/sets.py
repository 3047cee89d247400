"""From what a user types after `--data` to a list of image files."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Literal

from attnzoo.suggest import unknown
from restorers.data.images import SUFFIXES

Source = str | os.PathLike[str]
Split = Literal["train", "test"]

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

_ORIGINALS = re.compile(r"(^|[_ -])(hr|gt|original)$", re.IGNORECASE)
_DEGRADED = re.compile(r"(^|[_ -])(lq|lr|lrbic?)(x\d)?($|[_ -])|^(x\d|inputs?)$", re.IGNORECASE)


@dataclass(frozen=True)
class ImageSet:
    name: str
    folder: Path
    files: tuple[Path, ...]


def data_root() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("ATTNZOO_DATA") or cache / "attnzoo").expanduser()


def find_sets(sources: Source | Sequence[Source], split: Split = "test") -> list[ImageSet]:
    """Each source is a folder, one image, a set under the data root, or one of `PHOTOS`."""
    sources = [sources] if isinstance(sources, str | os.PathLike) else sources
    sets = [_find_set(os.fspath(source), split) for source in sources]
    names = [found.name for found in sets]
    return [
        found if names.count(found.name) == 1 else ImageSet(str(source), found.folder, found.files)
        for source, found in dict(zip(sources, sets, strict=True)).items()
    ]


def _find_set(source: str, split: Split) -> ImageSet:
    if source in PHOTOS:
        folder = Path(str(resources.files("skimage"))) / "data"
        return ImageSet(source, folder, tuple(folder / name for name in PHOTOS[source]))
    path = Path(os.path.abspath(_locate(source)))
    if path.is_file():
        return ImageSet(path.name, path.parent, (path,))
    folder = _originals_in(path, split)
    files = sorted(_images_under(folder), key=Path.as_posix)
    if any(_ORIGINALS.search(file.stem) for file in files):  # img_HR.png beside img_LR.png
        files = [file for file in files if not _DEGRADED.search(file.stem)]
    if not files:
        raise ValueError(f"no images in {folder} (looked for {', '.join(sorted(SUFFIXES))})")
    name = path.parent.name if _ORIGINALS.fullmatch(path.name) else path.name
    return ImageSet(name, folder, tuple(files))


def _locate(source: str) -> Path:
    if not source:
        raise ValueError("the name of a data set is empty")
    root = data_root()
    for path in (Path(source).expanduser(), root / source):
        if path.exists():
            return path
    if len(Path(source).parts) > 1:
        raise ValueError(f"no such folder or image: {source}")
    known = [*PHOTOS, *(path.name for path in _visible(root))] if root.is_dir() else list(PHOTOS)
    raise ValueError(
        f"{source} is neither a folder here nor in the data root {root} (ATTNZOO_DATA): "
        f"{unknown('data set', source, known)}"
    )


def _originals_in(folder: Path, split: Split) -> Path:
    """`Set5/HR` for `Set5`, and `DIV2K/DIV2K_train_HR` when training on `DIV2K`."""
    entries = _visible(folder)
    originals = [path for path in entries if path.is_dir() and _ORIGINALS.search(path.name)]
    if not originals or any(path.suffix.lower() in SUFFIXES for path in entries):
        return folder
    if len(originals) == 1:
        return originals[0]
    wanted = "train" if split == "train" else "val|test"
    matching = [path for path in originals if re.search(wanted, path.name, re.IGNORECASE)]
    if len(matching) != 1:
        choices = ", ".join(path.name for path in originals)
        raise ValueError(f"{folder} holds several sets ({choices}): name one of them")
    return matching[0]


def _images_under(folder: Path) -> Iterator[Path]:
    for path in files_under(folder):
        for inner in reversed(path.relative_to(folder).parents):
            if _DEGRADED.search(inner.name):
                raise ValueError(
                    f"{folder / inner} looks like degraded inputs: name the folder of originals"
                )
        if path.suffix.lower() in SUFFIXES:
            yield path


def files_under(folder: Path) -> Iterator[Path]:
    """At any depth, without hidden ones."""
    for path in _visible(folder):
        if not path.is_dir():
            yield path
        elif not folder.resolve().is_relative_to(path.resolve()):  # a link back up
            yield from files_under(path)


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
