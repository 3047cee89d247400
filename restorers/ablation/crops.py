"""Crops to compare by eye. They are chosen from the ground truth alone, so no row is favoured."""

import base64
import io
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy.ndimage import laplace
from skimage.transform import downscale_local_mean

from restorers.data.images import as_floats
from restorers.evaluation.cases import Case

_SIDE = 72  # in the ground truth's pixels, at most
_IMAGES = 3  # in all, but every dataset has at least one


@dataclass(frozen=True)
class Square:
    """A part of an input, in its pixels."""

    top: int
    left: int
    side: int

    def cut(self, image: np.ndarray, scale: int = 1) -> str:
        """That part of an image `scale` times as large, as a PNG in base 64."""
        top, left, side = (scale * length for length in (self.top, self.left, self.side))
        part = as_floats(image[top : top + side, left : left + side])
        shown = part[..., :3] if part.shape[2] >= 3 else part[..., 0]  # of two views, the first
        file = io.BytesIO()
        Image.fromarray(np.rint(shown.clip(0, 1) * 255).astype(np.uint8)).save(file, "png")
        return base64.b64encode(file.getvalue()).decode()


@dataclass(frozen=True)
class Crop:
    label: str
    png: str
    psnr: float | None = None


Comparisons = Iterable[tuple[str, list[Crop]]]  # each image's title, and its crops


def shown_images(datasets: Mapping[str, Sequence[Case]]) -> Iterator[tuple[str, int]]:
    """A dataset's name and a place in it."""
    for name, cases in datasets.items():
        for index in range(min(len(cases), math.ceil(_IMAGES / len(datasets)))):
            yield name, index


def most_detailed(ground_truth: np.ndarray, scale: int) -> Square:
    """Of a grid of squares, the one with the largest mean absolute Laplacian.

    That is taken at the input's size: finer texture is lost to every model alike.
    """
    grey = downscale_local_mean(as_floats(ground_truth).mean(axis=2), scale)
    side = min(_SIDE // scale, *grey.shape)
    rows, columns = (length // side for length in grey.shape)
    means = downscale_local_mean(np.abs(laplace(grey))[: rows * side, : columns * side], side)
    row, column = divmod(int(means.argmax()), columns)
    return Square(row * side, column * side, side)
