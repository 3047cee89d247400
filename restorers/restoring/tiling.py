"""Running a model on overlapping tiles of one size, and blending their outputs."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

OVERLAP = 48

Forward = Callable[[np.ndarray], np.ndarray]
"""From (H, W, C) integers to floats in about [0, 1], `scale` times as high and wide."""


@dataclass(frozen=True)
class Cuts:
    """Where the tiles lie along one side of an image."""

    length: int
    size: int
    overlap: int
    starts: tuple[int, ...]

    @property
    def padding(self) -> int:
        return self.starts[-1] + self.size - self.length


def cut(length: int, side: int, multiple: int, overlap: int | None = None) -> Cuts:
    """The fewest tiles of at most `side`, as small as they can be.

    Each starts at a multiple of `multiple`, so its windows lie where the whole image's would.
    """

    def rounded_up(pixels: float) -> int:
        return math.ceil(pixels / multiple) * multiple

    overlap = rounded_up(min(OVERLAP, side // 4) if overlap is None else overlap)
    largest = max(side // multiple * multiple, 2 * overlap, multiple)
    if length <= max(side, largest):
        return Cuts(length, length, 0, (0,))
    padded = rounded_up(length)
    count = math.ceil((padded - overlap) / (largest - overlap))
    size = rounded_up((padded - overlap) / count) + overlap
    starts = tuple(min(index * (size - overlap), padded - size) for index in range(count))
    return Cuts(length, size, overlap, starts)


def blended_bands(
    forward: Forward, image: np.ndarray, rows: Cuts, columns: Cuts, scale: int
) -> Iterator[np.ndarray]:
    """The output from top to bottom, so that only one row of tiles is ever held as floats."""
    if rows.padding or columns.padding:  # as the model would pad the whole image
        image = np.pad(image, ((0, rows.padding), (0, columns.padding), (0, 0)), "reflect")

    def band(top: int) -> np.ndarray:
        strip = image[top : top + rows.size]
        tiles = (forward(strip[:, left : left + columns.size]) for left in columns.starts)
        return np.concatenate(list(_joined(tiles, columns, scale, axis=1)), axis=1)

    return _joined(map(band, rows.starts), rows, scale, axis=0)


def _joined(
    pieces: Iterable[np.ndarray], cuts: Cuts, scale: int, axis: int
) -> Iterator[np.ndarray]:
    """The middle half of an overlap fades. A piece's outer quarter lacks context, and is cut."""
    margin, fade = cuts.overlap * scale // 4, cuts.overlap * scale // 2
    step = (cuts.size - cuts.overlap) * scale
    seams = [index * step + margin for index in range(1, len(cuts.starts))]
    ramp = ((np.arange(fade, dtype=np.float32) + 0.5) / max(fade, 1))[:, None, None]
    fading = None
    for piece, start, begin, end in zip(
        pieces, cuts.starts, [0, *seams], [*seams, cuts.length * scale], strict=True
    ):
        piece = piece.swapaxes(0, axis)[begin - start * scale :]
        if fading is not None:
            piece[:fade] = fading + ramp * (piece[:fade] - fading)
        fading = piece[end - begin :][:fade].copy()
        yield piece[: end - begin].swapaxes(0, axis)
