"""Which figures a study has, and their files for a paper."""

import re
from collections.abc import Mapping
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from restorers.ablation import columns, curves, plots
from restorers.ablation.captions import best_latency
from restorers.ablation.results import Ablation
from restorers.ablation.statistics import seed_gains
from restorers.files import write_atomically

Figures = dict[str, dict[str, Figure]]  # by section, then by title


def colours_of(ablation: Ablation) -> dict[str, str]:
    """Of the rows that finished."""
    trained = ablation.results[1:]
    return plots.palette(list(trained["attention"][trained["verdict"] != "failed"]))


def draw(ablation: Ablation, logs: pd.DataFrame) -> Figures:
    """`logs` has the lines of every run's log, with `attention` and `seed`."""
    colours = colours_of(ablation)
    return {
        "gain": _forests(ablation, colours) if len(colours) > 1 else {},
        "cost": _trade_offs(ablation, colours),
        "training": _curves(logs, ablation.baseline, colours),
    }


def save(figures: Figures, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    taken = set()
    for section, titled in figures.items():
        for title, figure in titled.items():
            name = "-".join(dict.fromkeys([section, *re.findall(r"\w+", title[:60].casefold())]))
            while name in taken:  # two datasets may differ in punctuation alone
                name += "_"
            taken.add(name)
            for kind in ("pdf", "png"):
                write_atomically(folder / f"{name}.{kind}", plots.rendered(figure, kind))


def _forests(ablation: Ablation, colours: Mapping[str, str]) -> dict[str, Figure]:
    runs, sets = ablation.runs_with_parts, columns.each_set(ablation)
    parts = {f"On {name}": (sets[name], runs[runs["test_set"] == name]) for name in sets}
    if (whole := ablation.runs["test_set"].nunique()) > 1:
        parts = {f"Mean of the {whole} sets": (ablation.results, ablation.runs)} | parts
    return {
        title: plots.forest(summary, seed_gains(scores, ablation.baseline), colours)
        for title, (summary, scores) in parts.items()
    }


def _trade_offs(ablation: Ablation, colours: Mapping[str, str]) -> dict[str, Figure]:
    """Not against a cost that was matched, where the front would only show rounding."""
    results = ablation.results
    results = results.assign(latency_ms=list(map(best_latency, results.to_dict("records"))))
    costs = {"latency_ms": "latency (ms)"}
    costs |= {"params": "parameters"} if ablation.study.match == "macs" else {"macs": "MACs"}
    return {
        f"PSNR against {title}": plots.trade_off(results, cost, title, colours)
        for cost, title in costs.items()
    }


def _curves(logs: pd.DataFrame, baseline: str, colours: Mapping[str, str]) -> dict[str, Figure]:
    """Curves of rows that saw the same batches lie on each other, so their gap is drawn too."""
    drawn = {}
    if "loss" in logs:
        loss = drawn["Training loss"] = curves.loss(logs)
        if baseline in loss and len(loss.columns) > 1:
            drawn["Loss over the baseline's (%)"] = 100 * (loss.div(loss[baseline], axis=0) - 1)
    if "val_psnr" in logs:
        psnr = drawn["Validation PSNR (dB)"] = curves.validation(logs)
        if baseline in psnr and len(psnr.columns) > 1:
            drawn["Validation gain (dB)"] = psnr.sub(psnr[baseline], axis=0)
    return {title: plots.curves(values, title, colours) for title, values in drawn.items()}
