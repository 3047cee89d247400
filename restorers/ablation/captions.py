"""The finding in one sentence, and the notes that say how the figures were made."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from restorers.ablation.config import AblationConfig
from restorers.ablation.intervals import CONFIDENCE, POWER
from restorers.ablation.measuring import BEST_PSNR
from restorers.ablation.rows import described
from restorers.ablation.sizing import TOLERANCE, sets_its_size
from restorers.ablation.statistics import metrics_in
from restorers.data.datasets import readable

Line = dict[Any, Any]  # of results.csv


@dataclass(frozen=True)
class Conditions:
    """The task and its protocol in words, and all that went otherwise than planned."""

    task: str
    protocol: str
    undiagnosed: dict[str, str]  # why, by label
    failed: dict[str, str] = field(default_factory=dict)
    blank: list[str] = field(default_factory=list)  # names of images
    exact: list[str] = field(default_factory=list)
    cramped: dict[str, int] = field(default_factory=dict)  # the patch size that each row needs


def finding(results: pd.DataFrame, baseline: str) -> str:
    untrained, *trained = results.to_dict("records")
    idle = all(row["psnr"] <= untrained["psnr"] for row in trained)
    caveat = f"; yet no row improves on {untrained['attention']}" if idle else ""
    return f"{_comparison(untrained, trained, baseline)}{caveat}."


def _comparison(untrained: Line, trained: list[Line], baseline: str) -> str:
    base = next(row for row in trained if row["attention"] == baseline)
    rivals = sorted((row for row in trained if row is not base), key=lambda row: -row["psnr_gain"])
    if not rivals:
        return (
            f"{baseline}, the only row, scores {base['psnr']:.3f} dB, against "
            f"{untrained['psnr']:.3f} dB for {untrained['attention']}"
        )
    top = rivals[0]
    if base["seeds"] == 1:
        return (
            f"One seed can't tell a gain from noise; on it, {top['attention']} does best against "
            f"{baseline}, at {top['psnr_gain']:+.3f} dB"
        )
    winners = [row for row in rivals if row["verdict"] == "better"]
    if not winners:
        return (
            f"No row beats {baseline} beyond the noise of {base['seeds']} seeds; the highest "
            f"against it is {top['attention']}, at {top['psnr_gain']:+.3f} dB ({_interval(top)})"
        )
    best, more = winners[0], len(winners) - 1
    others = f"; {more} more {'row beats' if more == 1 else 'rows beat'} it too" if more else ""
    return (
        f"{best['attention']} beats {baseline} by {best['psnr_gain']:.3f} dB ({_interval(best)}), "
        f"at {best_latency(best) / best_latency(base):.2f}× its latency{others}"
    )


def best_latency(row: Line) -> float:
    """Compiled or not, whichever is faster."""
    return float(np.fmin(row["latency_ms"], row.get("compiled_latency_ms", np.nan)))


def _interval(row: Line) -> str:
    gain, margin = row["psnr_gain"], row["psnr_gain_margin"]
    return f"{CONFIDENCE:.0%} interval {gain - margin:+.3f} to {gain + margin:+.3f}"


def notes(
    study: AblationConfig,
    conditions: Conditions,
    results: pd.DataFrame,
    runs: pd.DataFrame,
    baseline: str,
) -> list[str]:
    seeds, cost = len(study.seeds), results.iloc[-1]
    data = _datasets(study.data)
    *others, last = ["PSNR (dB)", *map(str.upper, metrics_in(runs)[1:])]
    metrics = f"{', '.join(others)} and {last}"
    sets = ", ".join(runs["test_set"].unique())
    scored = f"{metrics} are for {sets} ({conditions.protocol})"
    rivals = results[1:].dropna(subset="detectable_gain")
    corrected = f", corrected for {len(rivals)} comparisons" if len(rivals) > 1 else ""
    unless = ", unless it sets others," * any("steps" in study.settings(x) for x in study.rows)
    lines = [
        f"Each row trained for {study.steps} steps{unless} on {data}, for {conditions.task}.",
        *_fairness(study, baseline),
        f"{scored}: mean ± standard deviation over {seeds} seeds." if seeds > 1 else f"{scored}.",
        f"Gain is PSNR over {baseline}, paired by seed, ± its {CONFIDENCE:.0%} interval"
        f"{corrected}; it is within noise when that interval holds 0."
        if seeds > 1
        else f"Gain is PSNR over {baseline}. One seed can't tell a gain from noise.",
        *_sensitivity(rivals),
        *_resolution(study, rivals),
        *_tied_controls(study, rivals, baseline),
        f"MACs, latency and peak memory are for one {cost['input_size']} input in "
        f"{cost['dtype']} on {cost['device']}. A backend of cpu or triton means that the "
        "attention ran on our kernels; portable and torch are PyTorch's.",
        *_mishaps(study, conditions, baseline),
    ]
    if tiled := ", ".join(runs["attention"][runs["tiled"] > 0].unique()):
        lines.append(f"Some images were tiled to fit in memory, which changes scores: {tiled}.")
    if study.diagnostics:
        lines.append(
            f"Diagnostics are of the whole model at seed {study.seeds[0]}, and lower is better."
        )
    if {"ntk", "srga"} & set(study.diagnostics):
        lines.append(
            "The NTK's condition number, taken before training, and SRGA depend mostly on the "
            "backbone and the seed, so small differences mean nothing."
        )
    lines += [f"{row} could not be diagnosed: {why}" for row, why in conditions.undiagnosed.items()]
    return lines


def _datasets(sources: list[str]) -> str:
    return ", ".join(readable(Path(source).name) for source in sources)


def _fairness(study: AblationConfig, baseline: str) -> Iterator[str]:
    if study.match:
        cost = "MACs" if study.match == "macs" else "parameters"
        own = ", ".join(x for x in study.rows if x != baseline and sets_its_size(study, x))
        but = f", except {own}" if own else ""
        target = study.baseline_label
        yield f"Rows are sized to within {TOLERANCE:.0%} of the {cost} of {target}{but}."
    if study.tune:
        images = _datasets(study.val_data)
        yield (
            f"Each row took its best of {described(study.tune)} on {images}, with a seed that "
            "counts nowhere else."
        )


def _mishaps(study: AblationConfig, conditions: Conditions, baseline: str) -> Iterator[str]:
    for label, why in conditions.failed.items():
        yield f"{label} failed: {why}"
    if baseline != study.baseline_label:
        yield f"So {baseline} stands in for {study.baseline_label} as the baseline."
    if conditions.cramped:
        yield (
            f"In the patches of {', '.join(conditions.cramped)}, every window lay at a border, "
            "which can cost several dB on whole images: raise patch_size to "
            f"{max(conditions.cramped.values())}."
        )
    if conditions.blank:
        yield f"Blank images say nothing of a model, and are left out: {_some(conditions.blank)}."
    if conditions.exact:
        yield (
            f"An image that is restored exactly counts as {BEST_PSNR:.0f} dB, which can swamp a "
            f"gain: {_some(conditions.exact)}."
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)


def _resolution(study: AblationConfig, rivals: pd.DataFrame) -> Iterator[str]:
    if study.resolve:
        coarse = rivals["attention"][rivals["detectable_gain"] > study.resolve]
        if unresolved := ", ".join(label for label in coarse if not study.is_control(label)):
            yield (
                f"{len(study.seeds)} seeds are too few to find {study.resolve:g} dB for "
                f"{unresolved}: raise max_seeds."
            )


def _sensitivity(rivals: pd.DataFrame) -> Iterator[str]:
    gains = rivals.set_index("attention")["detectable_gain"]
    if len(gains):
        typical, worst = f"{gains.median():.3f} dB", f"{gains.max():.3f} dB"
        by_row = f" for the median row, and {worst} for {gains.idxmax()}" * (typical != worst)
        yield (
            f"The smallest gain that this study would find {POWER:.0%} of the time is about "
            f"{typical}{by_row}."
        )


def _tied_controls(study: AblationConfig, rivals: pd.DataFrame, baseline: str) -> Iterator[str]:
    if study.is_control(baseline):
        return
    for row in rivals.to_dict("records"):
        if study.is_control(row["attention"]) and row["verdict"] != "worse":
            verb = "beats" if row["verdict"] == "better" else "ties with"
            yield (
                f"The control {row['attention']}, which mixes no pixels, {verb} {baseline}, so "
                "this study can't rank attention. Add steps or seeds, or choose a harder task."
            )
