"""How far a model is from commuting with shifts, 90° rotations and flips."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from attnzoo.symmetry import FLIPS, TURNS, Transform
from restorers.diagnostics.probe import Model, Probe, probed
from restorers.diagnostics.samples import crop, photos
from restorers.tasks.base import Degradation

SIZE = 96
DIAGONAL = tuple(Transform((step, step)) for step in range(1, 9))
_AXES = (2, 3)


@dataclass(frozen=True)
class Error:
    """The mean of ‖f(Tx) − T f(x)‖ over the transforms T, in two units."""

    of_change: float
    """Over ‖f(x) − x‖, with x enlarged bilinearly. Passing the image through earns nothing."""
    of_output: float
    """Over ‖f(x)‖."""


def equivariance_errors(
    model: Model, *, size: int = SIZE, degrade: Degradation | None = None
) -> dict[str, Error]:
    """The errors for "shift", "turn" (a rotation) and "flip".

    Shifts move a patch of a photo over a flat ground, by 1 to 8 pixels along the diagonal, and are
    compared on the patch. Rotations and flips are compared on all of a photo that isn't square.

    Args:
        model: A module from images to images.
        size: The input's width.
        degrade: Makes the input from the photo. By default bicubic shrinking.
    """
    check_size(size)
    probe = probed(model)
    (photo,) = photos(probe.channels, probe.scale, degrade, count=1)
    whole = _Comparison(probe, crop(photo, 2 * size // 3, size))
    return {
        "shift": _on_flat_ground(probe, photo, size).mean(DIAGONAL),
        "turn": whole.mean(TURNS),
        "flip": whole.mean(FLIPS),
    }


def shift_errors(
    model: Model,
    most: int = 8,
    *,
    size: int = SIZE,
    degrade: Degradation | None = None,
    track: Callable[[Sequence[Transform]], Iterable[Transform]] = iter,
) -> np.ndarray:
    """`Error.of_change` for every shift, indexed by [down, right].

    Args:
        model, size, degrade: As for `equivariance_errors`.
        most: The largest shift, in pixels.
        track: Wraps the shifts, to show progress.
    """
    check_size(size, most)
    probe, steps = probed(model), range(most + 1)
    (photo,) = photos(probe.channels, probe.scale, degrade, count=1)
    comparison = _on_flat_ground(probe, photo, size)
    moves = [Transform((down, right)) for down in steps for right in steps]
    errors = [comparison.mean([move]).of_change for move in track(moves)]
    return np.reshape(errors, (most + 1, most + 1))


def check_size(size: int, most: int = 1) -> None:
    if size < 24:
        raise ValueError(f"the size must be at least 24 pixels, not {size}")
    if not 1 <= most <= size // 3:
        raise ValueError(f"at a size of {size}, shifts must be from 1 to {size // 3}, not {most}")


def _on_flat_ground(probe: Probe, photo: Tensor, size: int) -> "_Comparison":
    """Nothing enters or leaves such an image as it moves, so sums over all of it stay the same."""
    side = size // 3
    start = side - len(DIAGONAL) // 2
    patch = crop(photo, side, side)
    image = patch.mean(_AXES, keepdim=True).repeat(1, 1, size, size)
    image[..., start : start + side, start : start + side] = patch
    return _Comparison(probe, image, slice(start * probe.scale, (start + side) * probe.scale))


class _Comparison:
    """One image and its result, to which the results for its transforms are compared."""

    @torch.no_grad()
    def __init__(self, probe: Probe, image: Tensor, part: slice = slice(None)) -> None:
        self.probe, self.image, self.part = probe, image, (..., part, part)
        self.output = probe(image).double()
        self.length = self.change = self._norm(self.output)
        if self.output.shape[1] <= image.shape[1]:  # of two stacked views, the first
            kept = image[:, : self.output.shape[1]].to(self.output)
            plain = F.interpolate(kept, scale_factor=probe.scale, mode="bilinear")
            change = self._norm(self.output - plain)
            if change > 1e-6 * self.length:  # or else it is rounding
                self.change = min(change, self.length)

    @torch.no_grad()
    def mean(self, moves: Sequence[Transform]) -> Error:
        distance = fmean(map(self._distance, moves))
        if not distance:
            return Error(0.0, 0.0)
        return Error(*(distance / x if x else np.inf for x in (self.change, self.length)))

    def _distance(self, move: Transform) -> float:
        scale = self.probe.scale
        difference = self.probe(move(self.image, _AXES)) - move(self.output, _AXES, scale)
        return self._norm(difference.roll([-scale * step for step in move.shift], _AXES))

    def _norm(self, x: Tensor) -> float:
        return float(x[self.part].norm())
