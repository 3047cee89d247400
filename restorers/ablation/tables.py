"""The tables for the terminal and for Markdown."""

import re
from collections.abc import Iterator

import pandas as pd
from rich.cells import cell_len

from restorers.ablation import columns
from restorers.ablation.columns import Column
from restorers.ablation.results import Ablation

TERMINAL_WIDTH = 100


def terminal_tables(ablation: Ablation) -> Iterator[list[Column]]:
    """Each starts with the labels, and fits in `TERMINAL_WIDTH` if any column beside them can."""
    psnr, *other_scores = columns.scores(ablation.results)
    labels, costs = columns.labels(ablation), columns.costs(ablation)
    quality = [psnr, *columns.comparison(ablation)]
    fits = _width([labels, *costs, *quality]) <= TERMINAL_WIDTH
    groups = [costs + quality] if fits else [quality, costs]
    others = [*other_scores, *_psnr_by_set(ablation), columns.memory(ablation)]
    groups += [others + columns.diagnostics(ablation), columns.stated(ablation)]
    for group in filter(None, groups):
        table = [labels]
        for column in group:
            if len(table) > 1 and _width([*table, column]) > TERMINAL_WIDTH:
                yield table
                table = table[:1]
            table.append(column)
        yield table


def as_records(table: list[Column]) -> list[dict[str, str]]:
    """Without the untrained row, where it has nothing to show."""
    titles = [column.title for column in table]
    untrained, *trained = zip(*(column.cells for column in table), strict=True)
    lines = [untrained, *trained] if any(untrained[1:]) else trained
    return [dict(zip(titles, cells, strict=True)) for cells in lines]


def markdown(ablation: Ablation) -> str:
    labels, scores = columns.labels(ablation), columns.scores(ablation.results)
    gains = columns.comparison(ablation)
    costs = [*columns.costs(ablation), columns.memory(ablation)]
    main = [*costs, *_psnr_by_set(ablation), *scores, *gains]
    properties = columns.stated(ablation) + columns.diagnostics(ablation)
    tables = [_markdown_table([labels, *group]) for group in (main, properties)]
    return "\n\n".join([*tables, *map(_escaped, [ablation.finding, *ablation.notes])]) + "\n"


def _psnr_by_set(ablation: Ablation) -> list[Column]:
    sets = columns.each_set(ablation)
    return [columns.scores(sets[name], name, spread=False)[0] for name in sets if len(sets) > 1]


def _width(table: list[Column]) -> int:
    return sum(max(map(cell_len, [column.title, *column.cells])) + 2 for column in table) - 2


def _markdown_table(table: list[Column]) -> str:
    align = ["left" if column.is_text else "right" for column in table]
    frame = pd.DataFrame(as_records(table)).map(_escaped).rename(columns=_escaped)
    return frame.to_markdown(index=False, colalign=align, disable_numparse=True)


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|~&$])", r"\\\1", " ".join(text.split()))
