"""Small datasets of pairs, made from the built-in photos, so that every task can be tried offline.

Their degradations are crude imitations. A model trained on them is of no use on real photos.
"""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np
from filelock import FileLock

from attnzoo.folders import cache_root
from restorers.data.datasets import find_ground_truth
from restorers.data.images import Photo, as_floats, read_image, with_channels
from restorers.data.writing import write_photo

_FORMAT = 2  # changes with the pictures
_DEFOCUS = "photos-defocus"

# Casts that photos lack. Without them a small patch of haze or darkness looks like a pale or dark
# part of any photo, and a model of several tasks brightens or darkens those too.
_GREEN_MIST, _PURPLE_GLOW = np.array([0.3, 1.0, 0.4]), np.array([0.05, 0.0, 0.1])


def _streak(length: int, degrees: float) -> np.ndarray:
    """A blur kernel that is a line."""
    line = np.zeros((length, length), np.float32)
    line[length // 2] = 1
    rotation = cv2.getRotationMatrix2D((length // 2, length // 2), degrees, 1)
    kernel = cv2.warpAffine(line, rotation, (length, length))
    return kernel / kernel.sum()


def _rain(image: np.ndarray, random: np.random.Generator) -> np.ndarray:
    drops = (random.random(image.shape[:2]) < 0.004).astype(np.float32)
    return image + 6 * cv2.filter2D(drops, -1, _streak(15, random.uniform(70, 110)))[..., None]


def _haze(image: np.ndarray, random: np.random.Generator) -> np.ndarray:
    transmission = random.uniform(0.83, 0.87)
    return image * transmission + _GREEN_MIST * (1 - transmission)


def _blur(image: np.ndarray, random: np.random.Generator) -> np.ndarray:
    shaken = cv2.filter2D(image, -1, _streak(9, random.uniform(-10, 10)))
    return shaken + random.normal(0, 0.04, image.shape)


def _dark(image: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return image * random.uniform(0.68, 0.72) + _PURPLE_GLOW


_DEGRADATIONS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "photos-rain": _rain,
    "photos-haze": _haze,
    "photos-blur": _blur,
    "photos-dark": _dark,
}
TOY_PAIRS = (*_DEGRADATIONS, _DEFOCUS)


def toy_pairs(name: str) -> Path:
    """The dataset's folder in the cache. It appears whole or not at all."""
    folder = cache_root().absolute() / f"practice-{_FORMAT}" / name
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(".lock")):
        if not folder.exists():
            partial = folder.with_name(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            dtype = np.uint16 if name == _DEFOCUS else np.uint8
            for place, image in _pictures(name):
                pixels = np.rint(image.clip(0, 1) * np.iinfo(dtype).max).astype(dtype)
                write_photo(partial / f"{place}.png", Photo(pixels))
            partial.rename(folder)
    return folder


def _pictures(name: str) -> Iterator[tuple[str, np.ndarray]]:
    random = np.random.default_rng(0)
    for split in ("train", "test"):
        for path in find_ground_truth(f"photos-{split}", "test").files:
            image = as_floats(with_channels(read_image(path), 3))
            if name == _DEFOCUS:  # in DPDD's folders
                left, right = _views(image, random.uniform(2, 3))
                yield f"{split}_l/source/{path.stem}_L", left
                yield f"{split}_r/source/{path.stem}_R", right
                yield f"{split}_c/source/{path.stem}", (left + right) / 2
                yield f"{split}_c/target/{path.stem}", image
            else:
                yield f"{split}/input/{path.stem}", _DEGRADATIONS[name](image, random)
                yield f"{split}/target/{path.stem}", image


def _views(image: np.ndarray, radius: float) -> list[np.ndarray]:
    """Each half of a dual pixel sees the scene through half of the aperture."""
    y, x = np.mgrid[-4:5, -4:5]
    half = (radius + 0.5 - np.hypot(y, x)).clip(0, 1) * (x + 0.5).clip(0, 1)
    return [cv2.filter2D(image, -1, kernel / half.sum()) for kernel in (half, half[:, ::-1])]
