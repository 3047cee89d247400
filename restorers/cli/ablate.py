import textwrap
from typing import Annotated, Any

from typer import Option

import restorers
from restorers.cli import options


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
    from restorers.ablation.runner import RowsFailed

    overrides = options.settings(
        assignments,
        data=data,
        test_data=test_data,
        steps=steps,
        seeds=",".join(seed).split(",") if seed else None,
        attention=",".join(attention) if attention else None,
    )
    try:
        ablation = restorers.ablate(
            config, out, extra_rows=options.rows(row), redo=redo, device=device, **overrides
        )
    except RowsFailed as error:
        _print(error.ablation, as_json)
        raise
    _print(ablation, as_json)


def _print(ablation: Any, as_json: bool) -> None:
    from restorers.ablation.tables import TERMINAL_WIDTH, as_records, terminal_tables
    from restorers.terminal import note, print_json, print_table
    from restorers.training.process_group import is_main_process

    if not is_main_process():
        return
    if as_json:
        frames = {"results": ablation.results, "runs": ablation.runs, "sets": ablation.sets}
        records = {name: frame.to_dict("records") for name, frame in frames.items()}
        words = {"finding": ablation.finding, "notes": ablation.notes}
        print_json({**records, **words, "folder": ablation.folder})
    else:
        for table in terminal_tables(ablation):
            print_table(as_records(table), [column.title for column in table if column.is_text])
            print()
        for line in (ablation.finding, "", *ablation.notes):
            print(textwrap.fill(line, TERMINAL_WIDTH, break_on_hyphens=False))
    note(f"Saved results.md, .html and .tex, the CSV files and the figures in {ablation.folder}")
