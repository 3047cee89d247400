"""Turns one device's results into Markdown tables."""

import math
import re

import pandas as pd

from .targets import BEST, FLOOR, MATRIX_PRODUCT, OURS, PASSES, SECTIONS, TARGETS, TENFOLD

NONE = "–"
_TIMES = ("work", "input", "ours, ms", "best peer, ms", "speed-up")


class Contest:
    """Everyone's figures for one pass of one work. A missing figure is NaN."""

    def __init__(self, rows, section, work, pass_):
        timed = rows[rows.ms.notna()]
        here = timed[(timed.section == section) & (timed.work == work) & (timed.pass_ == pass_)]
        self.peers = here[~here.contender.isin([OURS, FLOOR])].sort_values("ms")
        self.ours, self.best = _first(here[here.contender == OURS]), _first(self.peers)
        product = _first(timed[timed.work == MATRIX_PRODUCT])
        macs = self.ours.macs * (1 if pass_ == "forward" else 3)
        floors = [_first(here[here.contender == FLOOR]).ms, macs / product.macs * product.ms]
        self.floor = pd.Series(floors, dtype=float).max()

    def peer(self, name):
        return self.best if name == BEST else _first(self.peers[self.peers.contender == name])

    def describe(self, peer):
        if math.isnan(peer.ms):
            return NONE
        mark = " ‡" if peer.separate else " †" if peer.run != self.ours.run else ""
        return f"{peer.contender} {_number(peer.ms)}{mark}"


def _first(rows):
    return rows.iloc[0] if len(rows) else pd.Series(math.nan, rows.columns)


def _number(value, unit=""):
    if pd.isna(value):
        return NONE
    return (f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}") + unit


def _markdown(lines):
    table = pd.DataFrame(lines).map(lambda cell: re.sub(r"([\\|*_`<\[])", r"\\\1", str(cell)))
    rows = [table.columns, ["---"] * table.shape[1], *table.to_numpy()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _judged(rows, target):
    """The figure that a target is about, and the words for its must and its goal."""
    contest = Contest(rows, target.section, target.work, target.pass_)
    figure, unit, judged = contest.ours.ms, "", "ms"
    if target.peer:
        figure, unit = contest.peer(target.peer).ms / figure, "×"
        judged = f"{_number(figure, unit)} as fast as {target.peer}"
    elif target.of:
        figure, unit = figure / Contest(rows, target.section, target.of, target.pass_).ours.ms, "×"
        judged = f"{_number(figure, unit)} the time of {target.of}"

    def verdict(limit):
        met = figure >= limit if target.peer else figure <= limit
        word = "not measured" if math.isnan(figure) else "met" if met else "missed"
        return f"{'≥' if target.peer else '≤'} {limit:g}{unit}: {word}"

    return contest, {
        "judged by": judged,
        "must": verdict(target.must),
        "goal": verdict(target.goal),
    }


def _comparison(contest):
    ours = contest.ours
    return {
        "ours, ms": _number(ours.ms),
        "best peer, ms": contest.describe(contest.best),
        "speed-up": _number(contest.best.ms / ours.ms, "×"),
        "over floor": _number(ours.ms / contest.floor, "×"),
        "MB, ours / peer": f"{_number(ours.peak_mb)} / {_number(contest.best.peak_mb)}",
    }


def targets(rows, figures=True):
    """Without `figures`, where the sections' tables have them."""
    lines = []
    for target in TARGETS[rows.kind[0]]:
        contest, verdicts = _judged(rows, target)
        name = {"work": target.title, "pass": PASSES[target.pass_]}
        lines.append(name | (_comparison(contest) if figures else {}) | verdicts)
    return _markdown(lines)


def contests(rows, section):
    works = rows[(rows.section == section) & (rows.contender == OURS) & rows.ms.notna()]
    order = works.assign(later=works.pass_ != "forward").sort_values(["work", "later"])
    return [Contest(rows, section, row.work, row.pass_) for row in order.itertuples()]


def section_table(rows, section):
    lines = []
    for contest in contests(rows, section):
        ours, others = contest.ours, [row for _, row in contest.peers.iloc[1:].iterrows()]
        name = {"work": ours.work, "input": ours["shape"], "pass": PASSES[ours.pass_]}
        ran = ", ".join(x for x in (ours.backend, ours["mode"]) if pd.notna(x))
        lines.append(
            name
            | {"GMACs": _number(ours.macs / 1e9), "ran as": ran}
            | _comparison(contest)
            | {"other peers, ms": "; ".join(map(contest.describe, others)) or NONE}
        )
    if section == "plumbing":  # it has no passes or MACs, and little of its memory is torch's
        lines = [{key: line[key] for key in _TIMES} for line in lines]
    return lines and _markdown(lines)


def scaling(rows):
    lines = []
    for section in SECTIONS:
        for large in (x.ours for x in contests(rows, section) if x.ours.work.endswith(TENFOLD)):
            work = large.work.removesuffix(TENFOLD)
            usual = Contest(rows, section, work, large.pass_).ours
            lines.append(
                {
                    "work": work,
                    "pass": PASSES[large.pass_],
                    "time": _number(large.ms / usual.ms, "×"),
                    "memory": _number(large.peak_mb / usual.peak_mb, "×"),
                }
            )
    return lines and _markdown(lines)


def not_run(rows):
    groups = rows[rows.ms.isna()].fillna({"note": ""}).groupby(["contender", "note"]).work
    lines = [
        {"contender": contender, "reason": note, "works": ", ".join(works.unique())}
        for (contender, note), works in groups
    ]
    return lines and _markdown(lines)
