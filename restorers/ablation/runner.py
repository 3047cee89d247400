"""`restorers.ablate`: every row with every seed, on the same batches, then the report."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from restorers.ablation.captions import Conditions
from restorers.ablation.config import AblationConfig, labelled
from restorers.ablation.curves import read_logs
from restorers.ablation.measuring import Evaluator, Measured, declarations
from restorers.ablation.report import write_report
from restorers.ablation.results import Ablation, summarise
from restorers.configs.fields import Names, Source, listed
from restorers.configs.reading import ConfigSource, checked, overridden, read_values
from restorers.devices import Device
from restorers.evaluation.cost import restorer_cost
from restorers.files import exclusive
from restorers.models.checkpoint import FINAL
from restorers.models.opening import open_model
from restorers.terminal import note, progress_bars, quiet
from restorers.training.data_module import DataModule
from restorers.training.loop import fit
from restorers.training.process_group import ProcessGroup, join_group
from restorers.training.run import Run
from restorers.training.trainer import output_folder, prepare, with_initial_task

DEFAULT_RECIPE = "quick-ablation"


def ablate(
    config: ConfigSource | None = None,
    out: Source | None = None,
    *,
    attention: str | Sequence[str] | None = None,
    extra_rows: Mapping[str, Any] | None = None,
    redo: Names = None,
    device: Device = None,
    **overrides: Any,
) -> Ablation:
    """Train, score and time each row in one backbone. Under `torchrun`, processes share the runs.

    Args:
        config, out, redo, device, **overrides: As for `train`. Runs already in `out` are reused.
        attention: Blocks that replace the config's rows.
        extra_rows: Further rows, as blocks by label.
    """
    name, values = read_values(DEFAULT_RECIPE if config is None else config)
    if "rows" in overrides:  # first, or it would drop the extra rows
        values["rows"] = overrides.pop("rows")
    values = _with_rows(values, attention, extra_rows or {})
    study = checked(AblationConfig, with_initial_task(overridden(values, overrides)))
    folder = output_folder(out, name)
    again = listed(redo)
    with join_group(device) as group, ExitStack() as held:
        with quiet(not group.is_main):
            runs, data = group.on_each(lambda: _prepare(study, folder, again, group))

        def claim_folder() -> None:
            held.enter_context(exclusive(folder))
            for run in runs:
                if run.label in again:
                    run.retire()

        group.on_main(claim_folder)
        if not all(group.all_gather(folder.is_dir())):
            raise ValueError(f"every machine must see {folder}: put --out on a shared file system")
        evaluator = Evaluator(data, group)
        measured = _train_and_measure(study, runs, evaluator, group)
        # The other processes wait, so that they don't disturb the timing.
        return group.on_main(lambda: _report(study, runs, evaluator, measured, folder))


def _with_rows(
    values: dict[str, Any], attention: str | Sequence[str] | None, extra_rows: Mapping[str, Any]
) -> dict[str, Any]:
    rows = values.get("rows") or {}
    if attention is not None:
        blocks = attention.split(",") if isinstance(attention, str) else attention
        if not (isinstance(blocks, Sequence) and all(isinstance(block, str) for block in blocks)):
            raise ValueError(f"attention takes the names of blocks, as a,b,c, not {attention!r}")
        rows = [block.strip() for block in blocks if block.strip()]
    rows = labelled(rows)
    if not isinstance(rows, Mapping):
        raise ValueError("config key rows: write one `label: block` line for each row")
    rows = {**rows, **extra_rows}
    if attention is not None and values.get("baseline") not in rows:
        values = {**values, "baseline": None}
    return {**values, "rows": rows} if rows else values


def _prepare(
    study: AblationConfig, folder: Path, redo: Sequence[str], group: ProcessGroup
) -> tuple[list[Run], DataModule]:
    # Seed by seed, so that a row that fails does so early.
    runs = [Run(study.run(label, seed), folder) for seed in study.seeds for label in study.rows]
    _refuse_namesakes(runs)
    data = prepare(runs, redo, group.device)
    if data.baseline_name in study.rows:
        raise ValueError(f"the label {data.baseline_name!r} is taken by the report")
    return runs, data


def _refuse_namesakes(runs: Sequence[Run]) -> None:
    """Two files that register one name would both train whichever was loaded last."""
    first: dict[str, Run] = {}
    for run in runs:
        for name, digest in run.user_blocks.items():
            if first.setdefault(name, run).user_blocks[name] != digest:
                raise ValueError(
                    f"the rows {first[name].label} and {run.label} are different code under one "
                    f"name, {name}: rename one of the files"
                )


def _train_and_measure(
    study: AblationConfig, runs: Sequence[Run], evaluator: Evaluator, group: ProcessGroup
) -> list[Measured]:
    diverged: dict[str, FloatingPointError] = {}
    bars = progress_bars()
    bars.disable |= not group.is_main  # they share a terminal
    progress = bars.add_task("runs", total=len(runs))

    def finish(run: Run) -> Measured | None:
        bars.update(progress, completed=runs.index(run))
        if run.label in diverged:
            return None
        reused = " (trained earlier)" if run.finished else ""
        first = run.config.seed == study.seeds[0]
        try:
            fit(run, evaluator.data, ProcessGroup(group.device), bars)  # this process alone
            found = evaluator.trained(
                run, with_crops=first, with_diagnostics=first and study.diagnostics
            )
        except FloatingPointError as error:  # the other rows are still worth their night
            diverged[run.label] = error
            note(f"{run}: diverged; going on with the other rows")
            return None
        note(f"{run}: {found.psnr:.3f} dB{reused}")
        return found

    with bars:
        measured = group.map(finish, runs)
    if errors := {row: error for each in group.all_gather(diverged) for row, error in each.items()}:
        raise FloatingPointError(
            f"{next(iter(errors.values()))}. The other rows' runs are kept: "
            f"leave out {', '.join(errors)} to get their table"
        )
    return list(filter(None, measured))


def _report(
    study: AblationConfig,
    runs: Sequence[Run],
    evaluator: Evaluator,
    trained: list[Measured],
    folder: Path,
) -> Ablation:
    data, untrained = evaluator.data, evaluator.untrained(folder)
    of_first_seed = trained[: len(study.rows)]

    note("Measuring latency and memory")
    size = (study.latency_size, study.latency_size)
    costs = {
        untrained.label: asdict(restorer_cost(open_model(data.baseline), size, evaluator.device))
    }
    properties: dict[str, dict[str, Any]] = {}
    for run, measured in zip(runs, of_first_seed, strict=False):
        model = open_model(run.folder / FINAL)
        properties[run.label] = declarations(model.net) | measured.diagnostics
        costs[run.label] = asdict(restorer_cost(model, size, evaluator.device))

    undiagnosed = {each.label: each.undiagnosed for each in trained if each.undiagnosed}
    conditions = Conditions(str(data.task), evaluator.protocol, undiagnosed)
    scores = [record for each in (untrained, *trained) for record in each.records()]
    ablation = summarise(study, conditions, scores, costs, properties, folder)
    comparisons = list(evaluator.comparisons([untrained, *of_first_seed]))
    write_report(ablation, read_logs(runs), comparisons)
    return ablation
