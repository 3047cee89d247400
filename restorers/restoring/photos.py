"""What a model never sees of a photo: its channels, depth, alpha and profile."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from restorers.data.images import Photo, with_channels
from restorers.restoring.inference import Inference
from restorers.restoring.resizing import Size, resized, visible_colours

COMPARED_SIDE = 1024
_GAP = 8


def restore_photo(
    inference: Inference,
    photo: Photo,
    right: Photo | None,
    size: Size,
    exact: bool,
    progress: Callable[[int, int], object],
) -> tuple[Photo, int]:
    """The result, and the number of tiles. A grey model takes colour one channel at a time."""
    pixels = _both_views(photo, right) if right else visible_colours(photo)
    model_channels = inference.model.in_channels or 3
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
    return resized(photo, pixels, restored, size), outputs[0].tiles


def _both_views(left: Photo, right: Photo) -> np.ndarray:
    """A dual-pixel camera's two views as one image of six channels."""
    kinds = [
        f"{view.pixels.shape[1::-1]} at {8 * view.pixels.itemsize} bits" for view in (left, right)
    ]
    if kinds[0] != kinds[1] or left.pixels.shape[2] != 3 or right.pixels.shape[2] != 3:
        raise ValueError(
            f"the two views must be in colour and alike, but are {' and '.join(kinds)}"
        )
    return np.dstack([visible_colours(left), visible_colours(right)])


def side_by_side(before: Photo, after: Photo) -> Photo:
    """The middle of each, pixel for pixel: shrinking a large photo would hide the difference."""
    in_before, in_after = [], []
    for old, new in zip(before.pixels.shape[:2], after.pixels.shape[:2], strict=True):
        kept = min(old, max(1, COMPARED_SIDE * old // new))
        first, last = (old - kept) // 2, (old + kept) // 2
        in_before.append(slice(first, last))
        in_after.append(slice(first * new // old, max(last * new // old, 1)))
    left, right = _cropped(before, *in_before), _cropped(after, *in_after)
    colours = visible_colours(left)
    left = resized(left, colours, colours, right.pixels.shape[:2])

    def joined(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        gap = np.full((len(old), _GAP, old.shape[2]), np.iinfo(old.dtype).max, old.dtype)
        return np.hstack([old, gap, new])

    alpha = None
    if left.alpha is not None and right.alpha is not None:
        alpha = joined(left.alpha, right.alpha)
    return replace(after, pixels=joined(left.pixels, right.pixels), alpha=alpha)


def _cropped(photo: Photo, rows: slice, columns: slice) -> Photo:
    alpha = None if photo.alpha is None else photo.alpha[rows, columns]
    return replace(photo, pixels=photo.pixels[rows, columns], alpha=alpha)
