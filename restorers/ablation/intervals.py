"""Intervals for the gains of several rows over one baseline, which hold for all rows at once.

Scores are (..., rows, seeds), with the baseline first. Seeds are taken to be independent, and a
row's gains normal. Only the width of an interval assumes that rows are about equally noisy.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import poch, stdtrit

CONFIDENCE, POWER = 0.95, 0.8
_TAIL = (1 - CONFIDENCE) / 2


@dataclass(frozen=True)
class Gains:
    """Each is (..., rows - 1). A true gain of `detectable` passes `margin` at the rate `POWER`."""

    mean: np.ndarray
    margin: np.ndarray
    detectable: np.ndarray


def gains_over_first(scores: np.ndarray) -> Gains:
    """Bonferroni's t intervals on the noise of all rows together, but never under a row's own.

    Three seeds say little of one row's noise: among 12 rows, its own corrected interval would be
    15 standard errors wide. Pooling gives back the degrees of freedom. With one row beside the
    baseline, this is the paired t-test.
    """
    gains = scores[..., 1:, :] - scores[..., :1, :]
    rows, seeds = gains.shape[-2:]
    mean = gains.mean(-1)
    if seeds < 2 or not rows:
        return Gains(mean, mean * np.nan, mean * np.nan)
    own = gains.std(-1, ddof=1) / np.sqrt(seeds)

    def alone(tail: float) -> np.ndarray:
        return -stdtrit(seeds - 1, tail) * own

    if seeds == 2 or rows == 1:  # two are too few to notice that one row is noisier than the rest
        margin = alone(_TAIL / rows)
    else:
        pooled, freedom = _pooled_error(scores, own)
        # The narrower of two intervals, so each gets half of the error. Then a noisy row can't
        # hide behind quiet ones, and a wild row can't drown the others.
        tail = _TAIL / rows / 2
        margin = -stdtrit(freedom, tail) * np.maximum(own, pooled)
        margin = margin.clip(alone(_TAIL), alone(tail))
    half = (seeds - 1) / 2
    bias = poch(half, 0.5) / np.sqrt(half)  # a few seeds' standard deviation tends to be too low
    return Gains(mean, margin, (margin + stdtrit(seeds - 1, POWER) * own) / bias)


def resolves(scores: np.ndarray, gain: float, rows: np.ndarray | bool = True) -> np.ndarray:
    """Whether these are seeds enough to find `gain` in each of `rows`.

    It looks at the noise alone. To stop on a verdict would give chance a try with every seed.
    """
    detectable = gains_over_first(scores).detectable
    return np.all(detectable <= gain, -1, where=rows) & (scores.shape[-1] >= 3)


def _pooled_error(scores: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A gain's standard error, and its degrees of freedom by Satterthwaite's rule.

    It comes from the residuals of rows and seeds. What the gains vary beyond that is the noise of
    the baseline, which they all share, and so has the degrees of freedom of a single row.
    """
    rows, seeds = own.shape[-1], scores.shape[-1]
    residuals = scores - scores.mean(-2, keepdims=True)
    common = 2 * residuals.var(-1, ddof=1).sum(-1, keepdims=True) / (rows * seeds)
    excess = (np.square(own).mean(-1, keepdims=True) - common).clip(0)
    total = common + excess
    share = np.divide(excess, total, out=np.zeros_like(total), where=total > 0)
    return np.sqrt(total), (seeds - 1) / (share**2 + (1 - share) ** 2 / rows)
