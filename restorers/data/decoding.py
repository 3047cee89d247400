"""From a file to the pixels that a task works on."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import cv2
import numpy as np

from restorers.data.images import read_image, to_8_bits, with_channels
from restorers.data.resize import downscale

Depth = Literal["8 bits", "high byte", "16 bits"]
"""`high byte` is how OpenCV, and so DPDD's single-image protocol, gets 8 bits from 16."""

_THUMBNAIL = (32, 32)


class Pixels(Protocol):
    """An (H, W, C) array, or an image on disk that is sliced like one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, where: tuple[slice, slice], /) -> np.ndarray: ...


@dataclass(frozen=True)
class Decoded:
    images: tuple[Pixels, ...]
    """The image, then its shrunk copy if one was asked for."""
    digest: str
    detail: np.ndarray
    """A thumbnail's Laplacian: unrelated pictures can share their lighting, but not this."""


@dataclass(frozen=True)
class Decoding:
    channels: int | None
    depth: Depth = "8 bits"
    scale: int = 1
    """The image is cropped to a multiple of it."""
    shrunk: bool = False
    """Whether to add a copy that MATLAB's bicubic has made `scale` times smaller."""
    original: bool = True
    """An input needs no `detail`, since only ground truth is compared. Cached files are named
    by these fields, so renaming one would orphan them."""

    def __call__(self, path: Path) -> Decoded:
        images = self.fitted(read_image(path))
        digest = hashlib.sha256(str(images[0].shape).encode())
        digest.update(images[0].data)
        compared = self.original and images[-1].size
        detail = _detail(images[-1]) if compared else np.empty(0, np.float32)
        return Decoded(images, digest.hexdigest()[:16], detail)

    def fitted(self, image: np.ndarray) -> tuple[np.ndarray, ...]:
        image = with_channels(self._at_depth(image), self.channels or image.shape[2])
        height, width = (side - side % self.scale for side in image.shape[:2])
        image = np.ascontiguousarray(image[:height, :width])
        if not self.shrunk:
            return (image,)
        return image, downscale(image, self.scale) if image.size else image

    def _at_depth(self, image: np.ndarray) -> np.ndarray:
        if self.depth == "16 bits":
            return image if image.dtype == np.uint16 else image * np.uint16(257)
        if self.depth == "high byte" and image.dtype == np.uint16:
            return (image >> 8).astype(np.uint8)
        return to_8_bits(image)


def _detail(image: np.ndarray) -> np.ndarray:
    grey = with_channels(image, 1).astype(np.float32)
    thumbnail = cv2.resize(grey, _THUMBNAIL, interpolation=cv2.INTER_AREA)
    return cv2.Laplacian(thumbnail, cv2.CV_32F)[1:-1, 1:-1].ravel()
