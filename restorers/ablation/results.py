"""What an ablation found, as data frames."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from restorers.ablation import captions, statistics
from restorers.ablation.config import AblationConfig

_LAST_COLUMNS = ["detectable_gain", "compiled_latency_ms", "settings"]


@dataclass(frozen=True)
class Ablation:
    results: pd.DataFrame  # results.csv: a line for each row, after one for the untrained input
    runs: pd.DataFrame  # runs.csv: a line for each row, seed and test set
    sets: pd.DataFrame  # sets.csv: a line for each test set, or part of one, and row
    runs_with_parts: pd.DataFrame
    finding: str
    notes: list[str]
    baseline: str
    folder: Path
    study: AblationConfig
    task: str


def summarise(
    study: AblationConfig,
    conditions: captions.Conditions,
    scores: list[dict[str, Any]],
    costs: dict[str, dict[str, Any]],
    properties: dict[str, dict[str, Any]],
    folder: Path,
) -> Ablation:
    """`costs` and `properties` hold further columns, by label. Parts count in no mean."""
    with_parts = pd.DataFrame(scores)
    with_parts["seed"] = pd.array([record["seed"] for record in scores], dtype="Int64")
    runs = with_parts[~with_parts.pop("is_part")].reset_index(drop=True)
    finished = [label for label in study.rows if label not in conditions.failed]
    baseline = study.baseline_label if study.baseline_label in finished else finished[0]
    sets = statistics.summary_by_set(with_parts, baseline)
    lines = []
    for summary in statistics.summary(runs, baseline).to_dict("records"):
        label = summary["attention"]
        line = {"attention": label, **costs[label], **summary}
        of_sets = sets[sets["attention"] == label].to_dict("records")
        for of_set in of_sets if len(of_sets) > 1 else ():
            for metric in statistics.metrics_in(runs):  # a dataset may be named `gain`
                line.setdefault(f"{metric}_{of_set['test_set']}", of_set[metric])
        lines.append(line | {"block": _block(study, label)} | properties.get(label, {}))
    results = pd.DataFrame(lines)
    for frame in (results, sets):  # a program may read the older columns by their place
        for column in frame.columns.intersection(_LAST_COLUMNS):
            frame[column] = frame.pop(column)
    finding = captions.finding(results, baseline)
    notes = captions.notes(study, conditions, results, runs, baseline)
    if failed := [{"attention": label, "verdict": "failed"} for label in conditions.failed]:
        marked = [line | {"block": _block(study, line["attention"])} for line in failed]
        results = pd.concat([results, pd.DataFrame(marked)], ignore_index=True)
        marked = [
            line | {"test_set": name} for name in sets["test_set"].unique() for line in failed
        ]
        sets = pd.concat([sets, pd.DataFrame(marked)], ignore_index=True)
    return Ablation(
        results, runs, sets, with_parts, finding, notes, baseline, folder, study, conditions.task
    )


def _block(study: AblationConfig, label: str) -> str:
    block = study.block(label) if label in study.rows else label
    return block if isinstance(block, str) else json.dumps(block)
