"""The results as columns of printed figures, from which every table picks."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from restorers.ablation.results import Ablation
from restorers.ablation.statistics import metrics_in
from restorers.metrics import METRICS
from restorers.terminal import short_count

_DIAGNOSTICS = {
    "shift_error": ("shift error", "{:.1e}"),
    "turn_error": ("rotation error", "{:.1e}"),
    "flip_error": ("flip error", "{:.1e}"),
    "ntk": ("NTK", "{:.1e}"),
    "srga": ("SRGA", "{:.3f}"),
}


@dataclass(frozen=True)
class Column:
    header: str
    cells: list[str]
    is_text: bool = False
    test_set: str = ""
    better: str = ""  # "higher" or "lower", where rows are ranked

    @property
    def title(self) -> str:
        return f"{self.header} {self.test_set}".rstrip()

    @property
    def ranks(self) -> list[int]:
        """1 for the best trained row and 2 for the next, else 0. Figures that print alike tie."""
        if not self.better:
            return [0] * len(self.cells)
        figures = pd.Series([float(cell.partition(" ")[0] or "nan") for cell in self.cells[1:]])
        places = figures.rank(method="dense", ascending=self.better == "lower")
        return [0, *(int(place) if place <= 2 else 0 for place in places)]


def labels(ablation: Ablation) -> Column:
    return Column("attention", list(ablation.results["attention"]), is_text=True)


def costs(ablation: Ablation) -> list[Column]:
    """A latency never stands without the backend that gave it."""
    results = ablation.results
    timed = {"latency_ms": "ms", "compiled_latency_ms": "compiled"}
    ran_on = results["backend"].where(results["mode"] != "graph", results["backend"] + ", graph")
    return [
        Column("params", _printed(results["params"], short_count)),
        Column("MACs", _printed(results["macs"], short_count)),
        *(Column(timed[x], _printed(results[x], "{:.2f}".format)) for x in timed if x in results),
        Column("backend", _printed(ran_on, str), is_text=True),
    ]


def memory(ablation: Ablation) -> Column:
    return Column("MB", _printed(ablation.results["peak_memory_mb"], "{:.1f}".format))


def settings(ablation: Ablation) -> list[Column]:
    """What each row sets, or `match` and `tune` gave it, if anything."""
    cells = _printed(ablation.results.get("settings", ()), str)
    return [Column("settings", cells, is_text=True)] if any(cells) else []


def scores(summary: pd.DataFrame, test_set: str = "", *, spread: bool = True) -> list[Column]:
    columns = []
    for metric in metrics_in(summary):
        figure = f"{{:.{METRICS[metric].digits}f}}".format
        cells = _printed(summary[metric], figure)
        if spread:
            cells = _plus_or_minus(cells, _printed(summary[f"{metric}_std"], figure))
        better = METRICS[metric].better
        columns.append(Column(metric.upper(), cells, test_set=test_set, better=better))
    return columns


def gain(summary: pd.DataFrame, test_set: str = "") -> Column:
    gains = summary["psnr_gain"].where(summary["verdict"] != "baseline")
    margins = _printed(summary["psnr_gain_margin"], "{:.3f}".format)
    cells = _plus_or_minus(_printed(gains, "{:+.3f}".format), margins)
    return Column("gain", cells, test_set=test_set)


def comparison(ablation: Ablation) -> list[Column]:
    verdicts = list(ablation.results["verdict"])
    return [gain(ablation.results), Column("verdict", verdicts, is_text=True)]


def each_set(ablation: Ablation) -> dict[Any, pd.DataFrame]:
    return dict(iter(ablation.sets.groupby("test_set", sort=False)))


def declared(ablation: Ablation) -> list[Column]:
    """What the blocks say of themselves."""
    headers = {"window_size": "window", "symmetries": "symmetries", "complexity": "complexity"}
    return [
        Column(header, _printed(ablation.results[key], str), is_text=True)
        for key, header in headers.items()
    ]


def stated(ablation: Ablation) -> list[Column]:
    return [*settings(ablation), *declared(ablation)]


def diagnostics(ablation: Ablation) -> list[Column]:
    """They have no interval, and rows often differ by less than seeds do, so none is ranked."""
    return [
        Column(header, _printed(ablation.results[key], figure.format))
        for key, (header, figure) in _DIAGNOSTICS.items()
        if key in ablation.results
    ]


def _printed(values: Iterable[Any], figure: Callable[[Any], str]) -> list[str]:
    return ["" if isinstance(x, float) and math.isnan(x) else figure(x) for x in values]


def _plus_or_minus(figures: list[str], widths: list[str]) -> list[str]:
    return [" ± ".join(filter(None, pair)) for pair in zip(figures, widths, strict=True)]
