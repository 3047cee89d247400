"""What a model never sees of a photo: its channels, depth, alpha and profile."""

from collections.abc import Callable
from dataclasses import replace

import cv2
import numpy as np

from restorers.data.images import Photo, with_channels
from restorers.restoring.inference import Inference

COMPARED_SIDE = 1024
_GAP = 8


def restore_photo(
    inference: Inference, photo: Photo, exact: bool, progress: Callable[[int, int], object]
) -> tuple[Photo, int]:
    """The result, and the number of tiles. A grey model takes colour one channel at a time."""
    pixels, model_channels = photo.pixels, inference.model.in_channels or 3
    parts = np.dsplit(pixels, pixels.shape[2]) if model_channels == 1 else [pixels]

    def rounded(band: np.ndarray) -> np.ndarray:
        band = with_channels(band, min(parts[0].shape[2], 3)).clip(0, 1)
        band *= np.iinfo(pixels.dtype).max
        return np.rint(band, out=band).astype(pixels.dtype)

    outputs = [
        inference(
            with_channels(part, model_channels),
            exact=exact or pixels.dtype != np.uint8,  # bfloat16 has 8 bits
            finish=rounded,
            progress=progress,
        )
        for part in parts
    ]
    restored = np.dstack([each.pixels for each in outputs]) if parts[1:] else outputs[0].pixels
    alpha = None if photo.alpha is None else _enlarged(photo.alpha, inference.model.scale)
    return replace(photo, pixels=restored, alpha=alpha), outputs[0].tiles


def both_views(left: Photo, right: Photo) -> Photo:
    """A dual-pixel camera's two views as one photo of six channels."""
    kinds = [
        f"{view.pixels.shape[1::-1]} at {8 * view.pixels.itemsize} bits" for view in (left, right)
    ]
    if kinds[0] != kinds[1] or left.pixels.shape[2] != 3 or right.pixels.shape[2] != 3:
        raise ValueError(
            f"the two views must be in colour and alike, but are {' and '.join(kinds)}"
        )
    return replace(left, pixels=np.dstack([left.pixels, right.pixels]))


def side_by_side(before: Photo, after: Photo) -> Photo:
    """The middle of each, pixel for pixel: shrinking a large photo would hide the difference."""
    scale = len(after.pixels) // len(before.pixels)
    spans = [(side, min(side, COMPARED_SIDE // scale)) for side in before.pixels.shape[:2]]

    def middle(image: np.ndarray, times: int) -> np.ndarray:
        rows, columns = (slice((n - k) // 2 * times, (n + k) // 2 * times) for n, k in spans)
        return image[rows, columns]

    def joined(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        left, right = _enlarged(middle(old, 1), scale), middle(new, scale)
        gap = np.full((len(left), _GAP, old.shape[2]), np.iinfo(old.dtype).max, old.dtype)
        return np.hstack([left, gap, right])

    alpha = None
    if before.alpha is not None and after.alpha is not None:
        alpha = joined(before.alpha, after.alpha)
    return replace(after, pixels=joined(before.pixels, after.pixels), alpha=alpha)


def _enlarged(image: np.ndarray, scale: int) -> np.ndarray:
    return np.atleast_3d(cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC))
