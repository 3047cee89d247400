"""The table for a paper, with the columns of TEAFormer's Tables 1 and 2."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from pylatexenc.latexencode import unicode_to_latex

from restorers.ablation import columns
from restorers.ablation.columns import Column
from restorers.ablation.results import Ablation

_MARKS = {0: "{}", 1: r"\textbf{{{}}}", 2: r"\underline{{{}}}"}
_ARROWS = {"": "", "higher": r"\,$\uparrow$", "lower": r"\,$\downarrow$"}
_LEGEND = "The best score is bold, and the second is underlined."


def latex(ablation: Ablation) -> str:
    table = _chosen_columns(ablation)
    untrained, *trained = map(_line, zip(*map(_cells, table), strict=True))
    # Of each dataset, the table gives means alone.
    notes = " ".join(ablation.notes).replace("mean ± standard deviation", "the mean")
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table*}",
        r"\centering\setlength{\tabcolsep}{4pt}\setlength{\belowcaptionskip}{6pt}",
        rf"\caption{{{escaped(notes)} {_LEGEND}}}",
        r"\label{tab:ablation}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{''.join('l' if column.is_text else 'r' for column in table)}}}",
        r"\toprule",
        *_set_names(table),
        _line(tuple(escaped(column.header) + _ARROWS[column.better] for column in table)),
        r"\midrule",
        untrained,
        r"\midrule",
        *trained,
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def escaped(text: str) -> str:
    """Also keeps TeX's default font from joining `--` or `!``, and from printing `|` as a dash."""
    text = unicode_to_latex(" ".join(text.split()), unknown_char_warning=False)
    return re.sub(r"([-!?])(?=[-`])", r"\1{}", text).replace("|", r"\textbar{}")


def _chosen_columns(ablation: Ablation) -> list[Column]:
    sets = columns.each_set(ablation)
    several = ablation.runs["test_set"].nunique() > 1
    symmetric = ablation.results["symmetries"].str.contains("rotation|flip", na=False).any()
    gain, verdicts = columns.comparison(ablation)
    gains = [y if y == "failed" else x for x, y in zip(gain.cells, verdicts.cells, strict=True)]
    return [
        columns.labels(ablation),
        *columns.declared(ablation),
        *columns.settings(ablation),
        *columns.costs(ablation),
        *(column for name in sets for column in columns.scores(sets[name], name, spread=False)),
        replace(gain, header="mean gain" if several else "gain", cells=gains),
        *(
            column
            for column in columns.diagnostics(ablation)
            if symmetric or not column.header.startswith(("rotation", "flip"))
        ),
    ]


def _cells(column: Column) -> Iterator[str]:
    for cell, rank in zip(column.cells, column.ranks, strict=True):
        text = escaped(cell) if column.is_text else re.sub("^-", "$-$", escaped(cell))
        yield _MARKS[rank].format(text)


def _set_names(table: list[Column]) -> list[str]:
    names, rules, first = [], [], 1
    for name, group in groupby(table, lambda column: column.test_set):
        span = len(list(group))
        names.append(rf"\multicolumn{{{span}}}{{c}}{{{escaped(name)}}}")
        rules.append(rf"\cmidrule(lr){{{first}-{first + span - 1}}}" if name else "")
        first += span
    return [_line(tuple(names)), "".join(rules)]


def _line(cells: tuple[str, ...]) -> str:
    return " & ".join(cells) + r" \\"
