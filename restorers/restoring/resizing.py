"""Bringing a model's result to its final size, so that a pixel counts as much as it shows."""

from dataclasses import replace

import cv2
import numpy as np
import torch
import torch.nn.functional as F

from restorers.data.images import Photo

Size = tuple[int, ...]
"""Height and width."""

_FAINT = 1 / 8  # of the most opaque pixel


def visible_colours(photo: Photo) -> np.ndarray:
    """What a model is given: a hidden or faint pixel has the colour of the nearest solid one."""
    if photo.alpha is None:
        return photo.pixels
    faint = photo.alpha[..., 0] <= int(_FAINT * photo.alpha.max())
    if not faint.any():
        return photo.pixels
    if faint.all():
        return np.zeros_like(photo.pixels)
    _, nearest = cv2.distanceTransformWithLabels(
        faint.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5, labelType=cv2.DIST_LABEL_PIXEL
    )
    nearest -= 1  # the solid pixels are numbered from 1, row by row
    return photo.pixels[~faint].take(nearest.astype(np.int32, copy=False), axis=0)


def resized(photo: Photo, given: np.ndarray, restored: np.ndarray, size: Size) -> Photo:
    """`photo` at `size`, where a model has made `restored` of the colours `given`.

    A model knows nothing of alpha. So where that varies, the result is bicubic weighted by alpha,
    plus what the model adds to plain bicubic.
    """
    height, width = photo.pixels.shape[:2]
    dpi = photo.dpi and (photo.dpi[0] * size[1] / width, photo.dpi[1] * size[0] / height)
    peak, alpha, coverage = np.iinfo(restored.dtype).max, photo.alpha, None
    if alpha is not None and alpha.min() == alpha.max():
        alpha = np.full((*size, 1), alpha.max())
    elif alpha is not None:
        weight = alpha[..., 0].astype(np.float32)
        coverage = _bicubic(weight, size)
        alpha = _rounded(coverage.copy(), peak).astype(alpha.dtype)[..., None]
        shows = alpha[..., 0] > 0
    if coverage is None and restored.shape[:2] == size:
        return replace(photo, pixels=restored, alpha=alpha, dpi=dpi)

    pixels = np.empty((*size, restored.shape[2]), restored.dtype)
    for channel in range(restored.shape[2]):  # one at a time, to hold few floats
        plane = _bicubic(restored[..., channel], size)
        if coverage is not None:
            term = _bicubic(given[..., channel], size)
            np.subtract(plane, term.clip(0, peak, out=term), out=plane, where=shows)
            term = _bicubic(photo.pixels[..., channel] * weight, size)
            np.divide(term, coverage, out=term, where=shows)
            np.add(plane, term.clip(0, peak, out=term), out=plane, where=shows)
        pixels[..., channel] = _rounded(plane, peak)
    return replace(photo, pixels=pixels, alpha=alpha, dpi=dpi)


def _bicubic(plane: np.ndarray, size: Size) -> np.ndarray:
    """With `antialias`, torch's kernel is that of MATLAB and Pillow, whichever way it resizes."""
    values = torch.from_numpy(plane.astype(np.float32))[None, None]
    if plane.shape != size:
        values = F.interpolate(values, size, mode="bicubic", antialias=True)
    return values[0, 0].numpy()


def _rounded(plane: np.ndarray, peak: int) -> np.ndarray:
    """In place."""
    return np.rint(plane, out=plane).clip(0, peak, out=plane)
