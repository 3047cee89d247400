"""Means and spreads over seeds, and which differences are only noise."""

import math
from typing import Any

import pandas as pd
from scipy.special import stdtrit

from restorers.metrics import METRICS

CONFIDENCE = 0.95


def compare(gains: pd.Series) -> dict[str, Any]:
    """A paired t-test on the gain at each seed: rows share a seed's batches and first weights."""
    gain, margin = gains.mean(), stdtrit(len(gains) - 1, (1 + CONFIDENCE) / 2) * gains.sem()
    if len(gains) < 2:
        verdict = "needs 2 seeds"
    elif abs(gain) > margin:
        verdict = "better" if gain > 0 else "worse"
    else:
        verdict = "within noise"
    return {"psnr_gain": gain, "psnr_gain_margin": margin, "verdict": verdict}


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
    lines = []
    for label, seeds in _by_seed(runs).items():
        line: dict[str, Any] = {"attention": label}
        for metric in metrics_in(runs):
            line |= {metric: seeds[metric].mean(), f"{metric}_std": seeds[metric].std()}
        line |= compare(gains[label]) | {"seeds": len(seeds.index.dropna())}
        if label == baseline:
            line |= {"psnr_gain_margin": math.nan, "verdict": "baseline"}
        lines.append(line)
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
