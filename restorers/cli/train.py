from typing import Annotated

from typer import Option

import restorers
from restorers.cli import options
from restorers.cli.eval import score_rows


def train(
    config: options.Config = None,
    out: options.Out = None,
    attention: Annotated[
        str | None,
        Option(metavar="BLOCK", help="As in tea, window:window_size=16 or my_file.py:MyBlock."),
    ] = None,
    init: Annotated[
        str | None,
        Option(metavar="MODEL", help="Fine-tune this run, file of weights or shipped model."),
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
    file's, and --attention swaps another block into it. Under torchrun, the processes share
    each batch.
    """
    from restorers.terminal import note, print_json, print_table
    from restorers.training.process_group import is_main_process

    block = options.block(attention) if attention else None
    overrides = options.settings(
        assignments, data=data, test_data=test_data, steps=steps, seed=seed, attention=block
    )
    overrides |= options.settings((), init=init)
    trained = restorers.train(config, out, blocks=blocks, redo=redo, device=device, **overrides)
    if not is_main_process():
        return
    if as_json:
        scores = trained.scores.as_dict() if trained.scores else {}
        baseline = trained.baseline.as_dict() if trained.baseline else None
        print_json({"folder": trained.folder, **scores, trained.baseline_name: baseline})
    elif trained.scores and trained.baseline:
        rows = score_rows(trained.folder.parent.name, trained.scores)
        rows += score_rows(trained.baseline_name, trained.baseline)
        print_table(rows, left=("model", "set"))
    note(f"The weights are in {trained.folder}")
