"""The report as one HTML file, which needs no network and runs no script."""

import base64
from collections.abc import Mapping

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from restorers.ablation import columns, curves, plots
from restorers.ablation.crops import Comparisons
from restorers.ablation.intervals import CONFIDENCE
from restorers.ablation.results import Ablation
from restorers.ablation.statistics import seed_gains
from restorers.configs.parsing import as_yaml
from restorers.devices import versions

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def page(ablation: Ablation, logs: pd.DataFrame, comparisons: Comparisons) -> str:
    """`logs` has the lines of every run's log, with `attention` and `seed`."""
    results, study, sets = ablation.results, ablation.study, columns.each_set(ablation)
    colours = plots.palette(list(study.rows))
    labels, scores = columns.labels(ablation), columns.scores(results)
    by_set = [
        column
        for name, summary in sets.items()
        for column in (*columns.scores(summary, name, spread=False), columns.gain(summary, name))
    ]
    costs = {"latency_ms": "latency (ms)", "macs": "MACs"}
    figures = {
        "gains": _forests(ablation, colours) if len(study.rows) > 1 else {},
        "costs": {
            f"PSNR against {title}": plots.trade_off(results, cost, title, colours)
            for cost, title in costs.items()
        },
        "curves": _curves(logs, ablation.baseline, colours),
    }
    return _TEMPLATES.get_template("page.html.jinja").render(
        ablation=ablation,
        comparisons=comparisons,
        name=ablation.folder.resolve().name,
        confidence=f"{CONFIDENCE:.0%}",
        colours=colours,
        test_sets=list(sets),
        main=[labels, *columns.comparison(ablation), *scores, *columns.costs(ablation)],
        by_set=[labels, *by_set],
        properties=[labels, *columns.diagnostics(ablation), *columns.declared(ablation)],
        figures=figures,
        embedded=_embedded,
        config=as_yaml(study.model_dump(mode="json")),
        versions=versions(),
    )


def _forests(ablation: Ablation, colours: Mapping[str, str]) -> dict[str, Figure]:
    runs, sets = ablation.runs_with_parts, columns.each_set(ablation)
    parts = {f"On {name}": (sets[name], runs[runs["test_set"] == name]) for name in sets}
    if (whole := ablation.runs["test_set"].nunique()) > 1:
        parts = {f"Mean of the {whole} sets": (ablation.results, ablation.runs)} | parts
    return {
        title: plots.forest(summary, seed_gains(scores, ablation.baseline), colours)
        for title, (summary, scores) in parts.items()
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


def _embedded(figure: Figure) -> str:
    return base64.b64encode(plots.as_svg(figure)).decode()
