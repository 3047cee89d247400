"""Means and spreads over seeds, and which differences are only noise."""

import math
from typing import Any

import numpy as np
import pandas as pd

from restorers.ablation.intervals import gains_over_first
from restorers.metrics import METRICS


def compare(gains: dict[str, pd.Series]) -> dict[str, dict[str, Any]]:
    """From each row's gain at each seed. The intervals hold for all of these rows at once."""
    if not gains:
        return {}
    by_seed = np.array(list(gains.values()))
    found = gains_over_first(np.vstack([np.zeros_like(by_seed[0]), by_seed]))
    return {
        label: {"psnr_gain": gain, "psnr_gain_margin": margin, "verdict": _verdict(gain, margin)}
        | {"detectable_gain": detectable}
        for label, gain, margin, detectable in zip(
            gains, found.mean, found.margin, found.detectable, strict=True
        )
    }


def _verdict(gain: float, margin: float) -> str:
    if math.isnan(margin):
        return "needs 2 seeds"
    return "within noise" if abs(gain) <= margin else "better" if gain > 0 else "worse"


def metrics_in(frame: pd.DataFrame) -> list[str]:
    return [metric for metric in METRICS if metric in frame]


def seed_gains(runs: pd.DataFrame, baseline: str) -> dict[str, pd.Series]:
    """Each row's PSNR over the baseline's, seed by seed, as a mean over the datasets in `runs`."""
    scores = {label: seeds["psnr"] for label, seeds in _by_seed(runs).items()}
    return {
        label: (psnr.item() if psnr.index.hasnans else psnr) - scores[baseline]
        for label, psnr in scores.items()
    }


def summary(runs: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """A line for each row: the mean over the datasets in `runs`, then over seeds."""
    gains = seed_gains(runs, baseline)
    unknown = dict.fromkeys(["psnr_gain_margin", "detectable_gain"], math.nan)
    compared = {baseline: {"psnr_gain": 0.0, **unknown, "verdict": "baseline"}}
    del gains[baseline]
    for untrained in runs["attention"][runs["seed"].isna()].unique():  # no rival, so it is apart
        compared |= compare({untrained: gains.pop(untrained)})
    compared |= compare(gains)
    lines = []
    for label, seeds in _by_seed(runs).items():
        line: dict[str, Any] = {"attention": label}
        for metric in metrics_in(runs):
            line |= {metric: seeds[metric].mean(), f"{metric}_std": seeds[metric].std()}
        lines.append(line | compared[label] | {"seeds": len(seeds.index.dropna())})
    return pd.DataFrame(lines)


def summary_by_set(runs: pd.DataFrame, baseline: str) -> pd.DataFrame:
    groups = runs.groupby("test_set", sort=False)
    summaries = {name: summary(of_set, baseline) for name, of_set in groups}
    return pd.concat(summaries, names=["test_set"]).reset_index(0).reset_index(drop=True)


def _by_seed(runs: pd.DataFrame) -> dict[Any, pd.DataFrame]:
    """The untrained row has one line, whose seed is missing."""
    return {
        label: row.groupby("seed", dropna=False)[metrics_in(runs)].mean()
        for label, row in runs.groupby("attention", sort=False)
    }
