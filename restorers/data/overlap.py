"""Finds a test image that is also in the training data, whatever its name or format."""

import hashlib
from collections.abc import Sequence

import cv2
import numpy as np

from restorers.data.images import with_channels
from restorers.data.pairs import Pair

_THUMBNAIL = (32, 32)
_SAME_PICTURE = 0.2  # the difference between two thumbnails' detail, relative to that detail


def pixel_digest(pair: Pair) -> str:
    digest = hashlib.sha256(str(pair.clean.shape).encode())
    digest.update(pair.clean.data)
    return digest.hexdigest()[:16]


def refuse_overlap(training: Sequence[Pair], held_out: Sequence[Pair]) -> None:
    """Catches exact copies, and ones that were compressed again or resized. Not crops."""
    training = [pair for pair in training if pair.clean.size]
    if not training or not held_out:
        return
    details = np.stack([_detail(pair) for pair in training])
    for pair in held_out:
        detail = _detail(pair)
        distances = np.linalg.norm(details - detail, axis=1)
        nearest = training[distances.argmin()]
        alike = distances.min() < _SAME_PICTURE * np.linalg.norm(detail)
        if alike or np.array_equal(nearest.clean, pair.clean):
            raise ValueError(
                f"the held-out image {pair.path} is in the training data too, as {nearest.path}"
            )


def _detail(pair: Pair) -> np.ndarray:
    """A thumbnail's Laplacian: unrelated pictures can share their lighting, but not this."""
    grey = with_channels(pair.degraded, 1).astype(np.float32)
    thumbnail = cv2.resize(grey, _THUMBNAIL, interpolation=cv2.INTER_AREA)
    return cv2.Laplacian(thumbnail, cv2.CV_32F)[1:-1, 1:-1].ravel()
