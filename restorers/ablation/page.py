"""The report as one HTML file, which needs no network and runs no script."""

import base64

import jinja2
from matplotlib.figure import Figure

from restorers.ablation import columns, plots
from restorers.ablation.crops import Comparisons
from restorers.ablation.figures import Figures, colours_of
from restorers.ablation.intervals import CONFIDENCE
from restorers.ablation.results import Ablation
from restorers.configs.parsing import as_yaml
from restorers.devices import versions

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def page(ablation: Ablation, figures: Figures, comparisons: Comparisons) -> str:
    results, study, sets = ablation.results, ablation.study, columns.each_set(ablation)
    labels, scores = columns.labels(ablation), columns.scores(results)
    costs = [*columns.costs(ablation), columns.memory(ablation)]
    by_set = [
        column
        for name, summary in sets.items()
        for column in (*columns.scores(summary, name, spread=False), columns.gain(summary, name))
    ]
    return _TEMPLATES.get_template("page.html.jinja").render(
        ablation=ablation,
        comparisons=comparisons,
        name=ablation.folder.resolve().name,
        confidence=f"{CONFIDENCE:.0%}",
        colours=colours_of(ablation),
        test_sets=list(sets),
        main=[labels, *columns.comparison(ablation), *scores, *costs],
        by_set=[labels, *by_set],
        properties=[labels, *columns.stated(ablation), *columns.diagnostics(ablation)],
        figures=figures,
        embedded=_embedded,
        config=as_yaml(study.model_dump(mode="json")),
        versions=versions(),
    )


def _embedded(figure: Figure) -> str:
    return base64.b64encode(plots.rendered(figure, "svg")).decode()
