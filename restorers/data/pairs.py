"""Pairs of a degraded image and its original: all that training and scoring know of a task."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from restorers.data.images import read_image, to_8_bits, with_channels
from restorers.data.resize import downscale
from restorers.data.sets import ImageSet


@dataclass(frozen=True)
class Pair:
    """Two 8-bit (H, W, C) images. The sides of `clean` are `scale` times those of `degraded`."""

    name: str
    path: Path
    degraded: np.ndarray
    clean: np.ndarray


def read_pair(images: ImageSet, path: Path, scale: int, channels: int) -> Pair:
    """Crop the original to a multiple of the scale, and shrink it with MATLAB's bicubic."""
    clean = with_channels(to_8_bits(read_image(path)), channels)
    height, width = (side // scale for side in clean.shape[:2])
    clean = np.ascontiguousarray(clean[: height * scale, : width * scale])
    degraded = downscale(clean, scale) if clean.size else clean
    return Pair(path.relative_to(images.folder).as_posix(), path, degraded, clean)


def read_pairs(sets: Sequence[ImageSet], scale: int, channels: int) -> list[Pair]:
    files = [(images, path, scale, channels) for images in sets for path in images.files]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(lambda arguments: read_pair(*arguments), files))
