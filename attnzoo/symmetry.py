"""Shifts, quarter turns and flips, and how far a function is from commuting with them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .ops.precision import wide_dtype
from .registry import BUILT_IN, SYMMETRIES, info, spec
from .suggest import unknown


@dataclass(frozen=True)
class Transform:
    """A left-right flip, then quarter turns, then a shift in pixels that wraps round the map."""

    shift: tuple[int, int] = (0, 0)
    turns: int = 0
    flip: bool = False

    def __call__(self, x: Tensor, axes: tuple[int, int] = (1, 2), scale: int = 1) -> Tensor:
        turned = (x.flip(axes[1]) if self.flip else x).rot90(self.turns, axes)
        return turned.roll([scale * step for step in self.shift], axes)


TURNS = tuple(Transform(turns=turns) for turns in (1, 2, 3))
FLIPS = tuple(Transform(turns=turns, flip=True) for turns in (0, 2))


def declared(block: nn.Module) -> frozenset[str]:
    """The symmetries of a `block` with the options that it has.

    They are its `symmetries` attribute if that holds names, or else what `register` was told.
    """
    # Ours have another name, which a subclass would inherit without the right to it.
    own = getattr(block, "_symmetries" if type(block) in BUILT_IN else "symmetries", None)
    listed = isinstance(own, set | frozenset | list | tuple)
    if own is None or not listed or not all(isinstance(name, str) for name in own):
        return info(spec(block)["name"]).symmetries
    for name in set(own).difference(SYMMETRIES):
        raise unknown("symmetry", name, SYMMETRIES)
    return frozenset(own)


def shifts(most: int) -> list[Transform]:
    """Every shift down and to the right by up to `most` pixels."""
    steps = range(most + 1)
    return [Transform((down, right)) for down in steps for right in steps if down or right]


@torch.no_grad()
def equivariance_error(
    function: Callable[[Tensor], Tensor],
    x: Tensor,
    transform: Transform,
    *,
    margin: int = 0,
    axes: tuple[int, int] = (1, 2),
) -> float:
    """‖f(Tx) − T f(x)‖ / ‖f(x)‖, over the pixels at least `margin` from the border, moved or not.

    Args:
        function: A block or a restorer, whose output may be enlarged.
        x: Its input.
        transform: T.
        margin: In the input's pixels.
        axes: Those of the height and the width: (2, 3) for a restorer.
    """
    y = function(x)
    scale = y.shape[axes[0]] // x.shape[axes[0]]
    found, wanted = function(transform(x, axes)), transform(y, axes, scale)
    for axis, step in zip(axes, transform.shift, strict=True):
        start = scale * (margin + max(step, 0))
        length = wanted.shape[axis] - scale * (2 * margin + abs(step))
        if length < 1:
            raise ValueError(f"a margin of {margin} and {transform} leave none of {tuple(x.shape)}")
        found, wanted = found.narrow(axis, start, length), wanted.narrow(axis, start, length)
    return relative_error(found, wanted)


def relative_error(found: Tensor, wanted: Tensor) -> float:
    """‖found − wanted‖ / ‖wanted‖, and 0 for equal tensors even if they are zero."""
    wanted = wanted.detach().to(wide_dtype(wanted))
    difference = (found.detach() - wanted).norm()
    return float(difference / wanted.norm()) if difference else 0.0
