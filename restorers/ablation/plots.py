"""The plots. Each is about as wide as a phone or a column of a paper, so its text stays legible."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, style
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

_INK, _FAINT = "#1c2430", "#8a94a3"
_WIDTH, _HEIGHT = 4.4, 3.3
_LONGEST_LABEL, _LEGEND_CHARACTERS = 34, 66
_BADGE = 14  # points from one's centre to another's
_FRONT: dict[str, Any] = {"color": _INK, "mfc": "none", "ms": 8, "lw": 0.8, "mew": 0.8, "zorder": 1}
_STYLE = {
    "text.parse_math": False,  # labels are the user's
    "svg.fonttype": "none",  # the browser has fonts for scripts that matplotlib's lacks
    "svg.hashsalt": "attnzoo",
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "font.size": 9.5,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "legend.handlelength": 1.6,
    "legend.columnspacing": 1,
    "text.color": _INK,
    "axes.edgecolor": _FAINT,
    "axes.labelcolor": _INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e9ecf1",
    "xtick.color": "#5a6575",
    "ytick.color": "#5a6575",
}


def palette(labels: Sequence[str]) -> dict[str, str]:
    """Ten strong colours, then ten dark ones."""
    strong, dark = (colormaps["tab10"](range(10)), colormaps["tab20b"](range(0, 20, 2)))
    return dict(zip(labels, cycle(map(to_hex, [*strong, *dark]))))


def forest(
    summary: pd.DataFrame, seeds: Mapping[str, pd.Series], colours: Mapping[str, str]
) -> Figure:
    """Each row's gain and its interval, over the gains of single seeds."""
    rows = [row for row in summary.to_dict("records") if row["attention"] in colours]
    baseline = next(row for row in rows if row["verdict"] == "baseline")
    rows.remove(baseline)
    with _axes(height=0.55 + 0.55 * len(rows)) as axes:
        beside = {"transform": axes.get_yaxis_transform(), "va": "center"}
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        for place, row in enumerate(rows):
            label, gain, margin = row["attention"], row["psnr_gain"], row["psnr_gain_margin"]
            colour, clear = colours[label], row["verdict"] in ("better", "worse")
            face = colour if clear else "white"
            axes.errorbar(gain, place, xerr=margin, fmt="D", color=colour, mfc=face, lw=2, ms=6)
            below = [place + 0.22] * len(seeds[label])
            axes.scatter(seeds[label], below, s=13, color=colour, alpha=0.6, linewidths=0)
            figure = f"{gain:+.3f}" + ("" if math.isnan(margin) else f" ± {margin:.3f}")
            axes.axhline(place - 0.56, color="#d5dae2", linewidth=0.6, zorder=1)
            axes.text(0, place - 0.32, _shortened(label), bbox=backing, **beside)
            axes.text(1, place - 0.32, figure, ha="right", color="#5a6575", bbox=backing, **beside)
        axes.axvline(0, color=_INK, linewidth=0.9, zorder=1)
        axes.set(ylim=(len(rows) - 0.56, -0.57), yticks=[])
        axes.set_xlabel(f"PSNR over {_shortened(baseline['attention'])} (dB)")
        axes.margins(x=0.08)
        axes.spines["left"].set_visible(False)
    return axes.figure


def trade_off(results: pd.DataFrame, cost: str, title: str, colours: Mapping[str, str]) -> Figure:
    """PSNR against a cost. Points carry their row's number, since long labels would collide."""
    rows = results.set_index("attention").loc[list(colours)]
    points = rows[[cost, "psnr"]].to_numpy(float)
    with _axes() as axes:
        for at, spread, colour in zip(points, rows["psnr_std"], colours.values(), strict=True):
            axes.errorbar(*at, yerr=spread, fmt="o", ms=3.5, color=colour, lw=0.8, capsize=2)
        (front,) = axes.plot(*pareto_front(points).T, "--o", label="best trade-offs", **_FRONT)
        axes.set(xlabel=title, ylabel="PSNR (dB)")
        axes.margins(0.12)
        if cost != "latency_ms":
            axes.xaxis.set_major_formatter(EngFormatter())
        _legend(axes.figure, colours, front, marker="o", linestyle="")
        _number(axes, points, list(colours.values()))
    return axes.figure


def pareto_front(points: np.ndarray) -> np.ndarray:
    """Those of the (cost, quality) points that no other beats in both, by cost."""
    points = points[np.lexsort((-points[:, 1], points[:, 0]))]
    best_before = np.maximum.accumulate(np.r_[-np.inf, points[:-1, 1]])
    return points[points[:, 1] > best_before]


def curves(values: pd.DataFrame, title: str, colours: Mapping[str, str]) -> Figure:
    """`values` has a column for each row, and is indexed by step."""
    with _axes() as axes:
        for label, column in values.items():
            points = column.dropna()
            marker = "o" if len(points) < 12 else ""
            axes.plot(points, color=colours[str(label)], linewidth=1.3, marker=marker, ms=3)
        axes.set(xlabel="step", ylabel=title)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        _legend(axes.figure, colours)
    return axes.figure


def rendered(figure: Figure, kind: str) -> bytes:
    """As "svg", "pdf" or "png", with no date, so that the same results give the same file."""
    file = io.BytesIO()
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
    with _styled():
        figure.savefig(file, format=kind, dpi=300, metadata=undated)
    return file.getvalue()


def _legend(figure: Figure, colours: Mapping[str, str], *more: Line2D, **look: Any) -> None:
    """Under the axes, where it covers nothing. The figure grows to hold it."""
    entries = [
        Line2D([], [], color=colour, label=f"{number}  {_shortened(label)}", **look)
        for number, (label, colour) in enumerate(colours.items(), 1)
    ]
    entries += more
    longest = max(len(str(entry.get_label())) for entry in entries)
    across = max(1, _LEGEND_CHARACTERS // (longest + 5))
    figure.legend(handles=entries, loc="outside lower center", ncols=across)
    figure.set_figheight(_HEIGHT + 0.18 * math.ceil(len(entries) / across))


def _number(axes: Axes, points: np.ndarray, colours: Sequence[str]) -> None:
    """Each point's badge goes to the nearest place that is clear of all points and badges."""
    figure: Any = axes.figure
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # or the badges would move the axes that they were fitted to
    unit = 72 / figure.dpi
    centres, (low, high) = axes.transData.transform(points) * unit, axes.bbox.get_points() * unit
    turns = np.exp(1j * np.pi * (0.25 + np.arange(16) / 8))
    rings = np.outer(_BADGE * np.arange(1, 12, 0.5), turns).ravel()
    offsets, taken = np.c_[rings.real, rings.imag], centres
    for number, (at, centre, colour) in enumerate(zip(points, centres, colours, strict=True), 1):
        places = centre + offsets
        inside = ((low + _BADGE / 2 < places) & (places < high - _BADGE / 2)).all(1)
        clear = np.linalg.norm(places[:, None] - taken, axis=2).min(1) > 0.99 * _BADGE
        offset = offsets[(inside & clear).argmax()]
        taken = np.vstack([taken, centre + offset])
        axes.annotate(
            f"{number}",
            at,
            offset,
            textcoords="offset points",
            ha="center",
            va="center_baseline",
            color="white",
            size=7,
            bbox={"boxstyle": f"circle,pad={0.3 if number < 10 else 0.18}", "fc": colour, "lw": 0},
            arrowprops={"arrowstyle": "-", "color": colour, "lw": 0.6, "shrinkA": 0, "shrinkB": 0},
        )


@contextmanager
def _axes(height: float = _HEIGHT) -> Iterator[Any]:
    with _styled():
        axes: Axes = Figure((_WIDTH, height), layout="constrained").subplots()
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        yield axes


@contextmanager
def _styled() -> Iterator[None]:
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def _shortened(label: str) -> str:
    """From the middle, since long labels tend to differ at their ends."""
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[: half - 1]}…{label[-half:]}"
