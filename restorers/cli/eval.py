from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

import restorers
from restorers.cli import options

if TYPE_CHECKING:
    from restorers.evaluation.results import Evaluation, Scores


def evaluate(
    context: Context,
    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="A run's folder, a file of weights, a shipped model, bicubic or identity.",
        ),
    ],
    data: Annotated[
        list[str],
        Option(
            metavar="DIR",
            help="A folder, a dataset in ATTNZOO_DATA, or INPUTS::TARGETS. Repeatable.",
        ),
    ],
    task: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Such as super-resolution, denoising, defocus, dual-pixel, all-in-one or pairs.  "
            "[default: what the model was trained for]",
        ),
    ] = None,
    scale: Annotated[
        int | None, Option(metavar="N", help="Needed for bicubic; a model knows its own.")
    ] = None,
    sigma: Annotated[
        list[str] | None,
        Option(metavar="N,N", help="Noise levels, out of 255.  [default: the run's, or 15,25,50]"),
    ] = None,
    metrics: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="Such as psnr,ssim,mae,lpips.  [default: the task's]"),
    ] = None,
    self_ensemble: options.SelfEnsemble = False,
    save: Annotated[
        str | None, Option(metavar="FILE.csv", help="Write each image's scores.")
    ] = None,
    blocks: options.Blocks = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Score a model under its task's published protocol."""
    from restorers.terminal import note, print_json, print_table

    scores = restorers.evaluate(**options.passed_on(context))
    if as_json:
        print_json({"model": model, **scores.as_dict()})
    else:
        print_table(score_rows(model, scores), left=("model", "set"))
        note(f"{scores.task}; {scores.protocol}")


def score_rows(model: str, scores: "Evaluation") -> list[dict[str, str]]:
    """A row for each dataset, after those of its parts. All-in-one work also reports their mean."""
    from restorers.metrics import METRICS

    rows: list[tuple[str, int, Scores]] = [
        (each.name, len(each.images), each)
        for whole in scores.sets
        for each in (*whole.parts, whole)
    ]
    if scores.balanced and len(scores.sets) > 1:
        rows.append(("mean", sum(len(each.images) for each in scores.sets), scores))
    return [
        {"model": model, "set": name, "images": str(count)}
        | {key.upper(): f"{row.values[key]:.{METRICS[key].digits}f}" for key in scores.metrics}
        for name, count, row in rows
    ]
