"""`restorers.ablate`: every row with every seed, on the same batches, then the report."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

from restorers.ablation.captions import Conditions
from restorers.ablation.config import TUNING_SEED, AblationConfig
from restorers.ablation.curves import read_logs
from restorers.ablation.jobs import JobRunner
from restorers.ablation.measuring import Evaluator, declarations, patch_needed
from restorers.ablation.report import write_report
from restorers.ablation.results import Ablation, summarise
from restorers.ablation.rows import Settings, described, labelled
from restorers.ablation.scheduler import Plan, Scheduler
from restorers.ablation.timing import row_cost
from restorers.configs.fields import Names, Source, listed
from restorers.configs.reading import ConfigSource, checked, overridden, read_values
from restorers.devices import Device
from restorers.evaluation.cost import restorer_cost
from restorers.files import exclusive
from restorers.models.checkpoint import FINAL, load
from restorers.models.opening import open_model
from restorers.terminal import note, quiet
from restorers.training.data_module import DataModule
from restorers.training.process_group import ProcessGroup, join_group
from restorers.training.run import Run
from restorers.training.trainer import output_folder, prepare, with_initial_task

DEFAULT_RECIPE = "quick-denoising"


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

    Raises:
        ValueError: If a row fails. The others still train, and the report is written first.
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
            plan = group.on_each(lambda: Plan(study, folder))
            candidates, runs, data = group.on_each(lambda: _prepare(plan, again, group))
            runner = JobRunner(study, data, group)
        group.on_main(lambda: held.enter_context(exclusive(folder)))
        if not all(group.all_gather(folder.is_dir())):
            raise ValueError(f"every machine must see {folder}: put --out on a shared file system")
        with closing(Scheduler(plan, runner, group, again)) as scheduler:
            if candidates:
                scheduler.tune(candidates)
                runs = _runs(plan, scheduler.labels)
            scheduler.train(runs)
            scheduler.resolve()
        failures = "; ".join(f"{label} failed: {why}" for label, why in scheduler.failed.items())
        if not scheduler.trained:
            raise ValueError(failures)
        # The other processes wait, so that they don't disturb the timing.
        ablation = group.on_main(lambda: _report(scheduler, runner.test))
    if failures:
        raise RowsFailed(f"{failures}. The other rows are in {folder / 'results.md'}", ablation)
    return ablation


class RowsFailed(ValueError):
    """Some rows did not finish. `ablation` has the results of the others."""

    def __init__(self, message: str, ablation: Ablation) -> None:
        super().__init__(message)
        self.ablation = ablation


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


def _runs(plan: Plan, labels: Sequence[str]) -> list[Run]:
    # Seed by seed, so that a row that fails does so early.
    return [plan.run(label, seed) for seed in plan.study.seeds for label in labels]


def _prepare(
    plan: Plan, redo: Sequence[str], group: ProcessGroup
) -> tuple[dict[Run, Settings], list[Run], DataModule]:
    """The runs of `tune`, those of the rows that it leaves alone, and the images."""
    study = plan.study
    candidates = {
        plan.run(label, TUNING_SEED, each): each
        for label in study.rows
        for each in study.candidates(label)
    }
    runs = _runs(plan, [label for label in study.rows if not study.candidates(label)])
    _refuse_namesakes([*candidates, *runs])
    data = prepare([*candidates, *runs], redo, group.device, study)
    if data.baseline_name in study.rows:
        raise ValueError(f"the label {data.baseline_name!r} is taken by the report")
    return candidates, runs, data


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


def _report(scheduler: Scheduler, evaluator: Evaluator) -> Ablation:
    study, plan, trained = scheduler.study, scheduler.plan, scheduler.trained
    data, untrained = evaluator.data, evaluator.untrained(plan.folder)
    of_first_seed = {run: x for run, x in trained.items() if x.seed == study.seeds[0]}

    note("Measuring latency and memory")
    size = (study.latency_size, study.latency_size)
    costs = {
        untrained.label: asdict(restorer_cost(open_model(data.baseline), size, evaluator.device))
    }
    properties: dict[str, dict[str, Any]] = {}
    cramped = {}
    for run, measured in of_first_seed.items():
        net = load(run.folder / FINAL)
        if needed := patch_needed(net, max(x.patch_size for x in run.config.all_stages)):
            cramped[run.label] = needed
        properties[run.label] = declarations(net) | measured.diagnostics
        properties[run.label]["settings"] = described(plan.settings(run.label))
        costs[run.label] = row_cost(study, run, evaluator.device)

    everything = [untrained, *trained.values()]
    conditions = Conditions(
        str(data.task),
        evaluator.protocol,
        undiagnosed={each.label: each.undiagnosed for each in everything if each.undiagnosed},
        failed=scheduler.failed,
        cramped=cramped,
        blank=evaluator.blank,
        exact=sorted({name for each in everything for name in each.exact}),
    )
    scores = [record for each in everything for record in each.records()]
    ablation = summarise(study, conditions, scores, costs, properties, plan.folder)
    comparisons = list(evaluator.comparisons([untrained, *of_first_seed.values()]))
    write_report(ablation, read_logs(list(trained)), comparisons)
    return ablation
