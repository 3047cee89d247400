"""Finds a test image that is also in the training data, whatever its name or format."""

from collections.abc import Iterator, Sequence

import numpy as np

from restorers.data.pairs import Example

_SAME_PICTURE = 0.2  # the difference between two thumbnails' detail, relative to that detail


def overlaps(training: Sequence[Example], held_out: Sequence[Example]) -> Iterator[str]:
    """Names exact copies, and ones that were compressed again or resized. Not crops."""
    by_digest = {each.digests[0]: each for each in reversed(training) if each.detail.size}
    if not by_digest or not held_out:
        return
    targets = list(by_digest.values())
    details = np.stack([each.detail for each in targets], dtype=np.float64)
    squares = np.square(details).sum(1)
    for example in {each.path: each for each in held_out}.values():
        nearest = targets[(squares - 2 * (details @ example.detail)).argmin()]
        distance = np.linalg.norm(nearest.detail - example.detail)
        alike = distance < _SAME_PICTURE * np.linalg.norm(example.detail)
        if twin := by_digest.get(example.digests[0], nearest if alike else None):
            yield f"the held-out image {example.path} is in the training data too, as {twin.path}"
