"""ablate, train and eval."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import restorers
from restorers.cli import options

if TYPE_CHECKING:
    from restorers.evaluation.scoring import Evaluation


def ablate(
    config: options.Config = None,
    out: options.Out = None,
    attention: Annotated[
        list[str] | None,
        Option(metavar="A,B,C", help="The rows: names of blocks, or my_file.py:MyBlock."),
    ] = None,
    row: Annotated[
        list[str] | None,
        Option(metavar="LABEL=BLOCK", help="Add a row, as in w16=window:window_size=16."),
    ] = None,
    data: options.Data = None,
    test_data: options.TestData = None,
    steps: options.Steps = None,
    seed: Annotated[
        list[str] | None, Option("--seed", "--seeds", metavar="N,N", help="The seeds.")
    ] = None,
    assignments: options.Settings = None,
    redo: options.Redo = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Train several blocks in one backbone, and compare them.

    With no CONFIG, a small recipe runs offline in a few minutes. The same command again goes on
    where it stopped.
    """
    from restorers.ablation.report import TEXT_COLUMNS
    from restorers.terminal import note, print_json, print_table

    overrides = options.settings(
        assignments,
        data=data,
        test_data=test_data,
        steps=steps,
        seeds=",".join(seed).split(",") if seed else None,
        attention=",".join(attention) if attention else None,
    )
    ablation = restorers.ablate(
        config, out, extra_rows=options.rows(row), redo=redo or (), device=device, **overrides
    )
    if as_json:
        frames = {"results": ablation.results, "runs": ablation.runs}
        records = {name: frame.to_dict("records") for name, frame in frames.items()}
        print_json({**records, "notes": ablation.notes, "folder": ablation.folder})
    else:
        print_table(ablation.table(), left=TEXT_COLUMNS)
        print("", *ablation.notes, sep="\n")
    note(f"Saved results.md, results.csv and runs.csv in {ablation.folder}")


def train(
    config: options.Config = None,
    out: options.Out = None,
    attention: Annotated[
        str | None,
        Option(metavar="BLOCK", help="As in tea, window:window_size=16 or my_file.py:MyBlock."),
    ] = None,
    init: Annotated[
        str | None,
        Option(metavar="MODEL", help="Fine-tune this run, checkpoint or official SwinIR file."),
    ] = None,
    blocks: options.Blocks = None,
    data: options.Data = None,
    test_data: options.TestData = None,
    steps: options.Steps = None,
    seed: Annotated[int | None, Option(metavar="N", help="The seed.")] = None,
    assignments: options.Settings = None,
    redo: options.Redo = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Train one model; the same command again resumes it.

    With no CONFIG, a small recipe runs offline in about a minute. With --init, the model is the
    file's, and --attention swaps another block into it.
    """
    from restorers.terminal import note, print_json, print_table

    block = options.block(attention) if attention else None
    overrides = options.settings(
        assignments, data=data, test_data=test_data, steps=steps, seed=seed, attention=block
    )
    overrides |= options.settings((), init=init)
    trained = restorers.train(
        config, out, blocks=blocks or (), redo=redo or (), device=device, **overrides
    )
    if as_json:
        scores = asdict(trained.scores) if trained.scores else {}
        bicubic = asdict(trained.bicubic) if trained.bicubic else None
        print_json({"folder": trained.folder, **scores, "bicubic": bicubic})
    elif trained.scores and trained.bicubic:
        rows = _rows(trained.folder.parent.name, trained.scores) + _rows("bicubic", trained.bicubic)
        print_table(rows, left=("model", "set"))
    note(f"The weights are in {trained.folder}")


def evaluate(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A run's folder, a checkpoint file, or bicubic.")
    ],
    data: Annotated[
        list[str],
        Option(
            metavar="DIR", help="The originals: a folder, or a set in ATTNZOO_DATA. Repeatable."
        ),
    ],
    scale: options.Scale = None,
    blocks: options.Blocks = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Score a model: PSNR and SSIM under the published protocol."""
    from restorers.terminal import note, print_json, print_table

    scores = restorers.evaluate(model, data, scale=scale, blocks=blocks or (), device=device)
    if as_json:
        print_json({"model": model, **asdict(scores)})
    else:
        print_table(_rows(model, scores), left=("model", "set"))
        note(f"×{scores.scale}; {scores.protocol}")


def _rows(model: str, scores: "Evaluation") -> list[dict[str, str]]:
    return [
        {
            "model": model,
            "set": each.name,
            "images": str(len(each.images)),
            "PSNR": f"{each.psnr:.3f}",
            "SSIM": f"{each.ssim:.4f}",
        }
        for each in scores.sets
    ]
