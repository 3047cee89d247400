"""Finds a held-out image that is also in the training data, whatever its name or format.

Thumbnails pick a few suspects for each image, and only those are compared in their pixels.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import cv2
import numpy as np

from restorers.data.images import as_floats, with_channels
from restorers.data.pairs import Example

_SUSPECTS = 8  # for each held-out image
_SUSPICIOUS, _SAME_PICTURE = 0.5, 0.7  # correlations: of thumbnails, and of fine detail
_SIDE = 160  # the most pixels a side at which two images are compared
_FAINT = 0.3 / 255  # detail that compression alone can add or remove
_FLAT, _SPARSE = 0.002, 0.15  # shares of an image that have detail
_STRAY = 0.12  # of its contrast: the most that a sparse image's copy differs anywhere
_TRIMMED = 0.02  # of a side: what a copy may have lost, besides the crop to a multiple of the scale


def overlaps(training: Sequence[Example], held_out: Sequence[Example]) -> Iterator[str]:
    """Names copies, even if mirrored, turned by quarters, resized or compressed. Not crops."""
    by_digest = {each.digests[0]: each for each in reversed(training) if each.detail.size}
    known = list(by_digest.values())
    if not known or not held_out:
        return
    outlines = np.stack([_outline(each).ravel() for each in known])
    for example in {each.path: each for each in held_out}.values():
        twin = by_digest.get(example.digests[0])
        if twin is None:
            twin = _copy_of(example, known, outlines)
        elif not np.ptp(example.ground_truth[:, :], axis=(0, 1)).any():
            continue  # blank pages are alike without being copies
        if twin:
            yield f"the held-out image {example.path} is in the training data too, as {twin.path}"


def _copy_of(example: Example, known: list[Example], outlines: np.ndarray) -> Example | None:
    outline = _outline(example)
    likeness = (outlines @ np.stack([_turned(outline, n).ravel() for n in range(8)], 1)).ravel()
    suspects = np.flatnonzero(likeness > _SUSPICIOUS)
    for suspect in suspects[np.argsort(-likeness[suspects])[:_SUSPECTS]]:
        index, orientation = divmod(suspect, 8)
        if _are_alike(_turned(_grey(example), orientation), _grey(known[index]), example.scale):
            return known[index]
    return None


def _turned(image: np.ndarray, orientation: int) -> np.ndarray:
    return np.rot90(image.T if orientation >= 4 else image, orientation)


def _outline(example: Example) -> np.ndarray:
    """The thumbnail's detail, coarse enough to outlast a slight shift, at length 1."""
    side = int(example.detail.size**0.5)
    smooth = cv2.GaussianBlur(example.detail.reshape(side, side), (0, 0), 1.5)
    coarse = cv2.resize(smooth, (side // 2, side // 2), interpolation=cv2.INTER_AREA)
    return coarse / (np.linalg.norm(coarse) + 1e-6)


def _grey(example: Example) -> np.ndarray:
    return as_floats(with_channels(example.ground_truth[:, :], 1))[..., 0]


def _are_alike(first: np.ndarray, second: np.ndarray, scale: int) -> bool:
    sides = np.minimum(first.shape, second.shape)[::-1]
    size = sides.clip(max=_SIDE).tolist()
    first, second = (
        cv2.GaussianBlur(cv2.resize(image, size, interpolation=cv2.INTER_AREA), (0, 0), 1.2)
        for image in (first, second)
    )
    second = _aligned(second, first, _TRIMMED + scale / sides)
    ours, theirs = _texture(first), _texture(second)
    shares = np.square(ours).mean(), np.square(theirs).mean()
    if min(shares) < _FLAT or (ours * theirs).mean() < _SAME_PICTURE * np.sqrt(np.prod(shares)):
        return False
    # A watermark may be most of the detail that two nearly blank pictures have.
    return bool(min(shares) > _SPARSE or abs(first - second).max() < _STRAY * np.ptp(first))


def _aligned(image: np.ndarray, reference: np.ndarray, slack: np.ndarray) -> np.ndarray:
    """No corner moves by more than `slack`, a share of the width and one of the height."""
    height, width = image.shape
    still = np.eye(2, 3, dtype=np.float32)
    with suppress(cv2.error):  # it doesn't converge on unrelated pictures
        stop = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-4)
        _, warp = cv2.findTransformECC(reference, image, still.copy(), cv2.MOTION_AFFINE, stop)
        corners = np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
        if (abs((warp - still) @ corners).max(1) <= slack * (width, height)).all():
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            return cv2.warpAffine(image, warp, (width, height), None, flags, cv2.BORDER_REPLICATE)
    return image


def _texture(image: np.ndarray) -> np.ndarray:
    """Detail at a strength near 1 wherever there is any, so that no one edge decides.

    The mixed derivative is blind to what unrelated pictures share: lighting, frames and rules.
    """
    detail = cv2.Sobel(image, cv2.CV_32F, 1, 1, scale=1 / 4)
    return detail / np.sqrt(cv2.GaussianBlur(np.square(detail), (0, 0), 3) + _FAINT**2)
