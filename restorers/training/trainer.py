"""`restorers.train`, and the checks that a run or a whole ablation passes before it starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from attnzoo.registry import Spec
from attnzoo.suggest import unknown
from restorers.configs.fields import Names, Source, listed
from restorers.configs.reading import ConfigSource, checked, overridden, read_values
from restorers.devices import Device
from restorers.evaluation.scoring import Evaluation, score
from restorers.models.checkpoint import FINAL, load, read_checkpoint, trained_for
from restorers.terminal import note, progress_bars, quiet
from restorers.training import generators
from restorers.training.config import ExperimentConfig, TrainConfig
from restorers.training.data_module import DataModule, read_data
from restorers.training.dry_run import dry_run
from restorers.training.loop import fit
from restorers.training.process_group import ProcessGroup, join_group
from restorers.training.run import Run

DEFAULT_RECIPE, FINE_TUNING_RECIPE = "quick-train", "quick-finetune"


@dataclass(frozen=True)
class Trained:
    """The final EMA weights, and their scores beside the input's if there is test data."""

    net: torch.nn.Module
    folder: Path
    scores: Evaluation | None
    baseline: Evaluation | None
    baseline_name: str


def train(
    config: ConfigSource | None = None,
    out: Source | None = None,
    *,
    attention: Spec | None = None,
    blocks: Names = None,
    redo: Names = None,
    device: Device = None,
    **overrides: Any,
) -> Trained:
    """Train one model, or resume its run. Under `torchrun`, the processes share each batch.

    Args:
        config: A YAML file, a shipped recipe's name or a mapping.
        out: The run goes in `out/<label>/seed-<n>`. By default `runs/<config's name>`.
        attention: A block's name, or a mapping with `name` and options.
        blocks: Any blocks of your own that the weights in `init` use.
        redo: The label of a run to set aside and train again.
        device: "cpu", "cuda" or "cuda:N". By default the GPU, if there is one.
        **overrides: Config keys. `init=FILE` starts from trained weights.
    """
    default = FINE_TUNING_RECIPE if overrides.get("init") else DEFAULT_RECIPE
    name, values = read_values(default if config is None else config)
    if "rows" in values:
        raise ValueError(f"{name} has `rows`, so it is a config for `ablate`")
    if attention is not None:
        values = overridden(values, {"model.attention": attention})
    values = with_initial_task(overridden(values, overrides))
    run = Run(checked(TrainConfig, values), output_folder(out, name), blocks)
    with join_group(device) as group, quiet(not group.is_main):
        return _train(run, listed(redo), group)


def with_initial_task(values: dict[str, Any]) -> dict[str, Any]:
    """A config that names no task goes on with that of its `init`."""
    init = values.get("init")
    if "task" in values or not (init and isinstance(init, str | PathLike)):
        return values
    recorded = trained_for(init)
    for key in values:
        if str(key).startswith("train_"):  # another degradation is scored at its own levels
            recorded.pop(key.replace("train_", "test_", 1), None)
    return recorded | values


def _train(run: Run, redo: Sequence[str], group: ProcessGroup) -> Trained:
    if run.init and run.init.report:
        note(run.init.report)
    smallest = min(stage.batch_size for stage in run.config.all_stages)
    if smallest < group.world_size:
        raise ValueError(
            f"batch_size is the total over all processes, so {smallest} is too few for "
            f"{group.world_size} of them"
        )
    data = group.on_each(lambda: prepare([run], redo, group.device))
    run.check_agreement(group.all_gather(run.identity(data.files)))
    if redo:
        group.on_main(run.retire)
    if run.finished:
        note(f"{run}: already trained")
    with progress_bars() as bars:
        fit(run, data, group, bars)
    net = _final_model(run, group).to(group.device)
    scores, baseline = (
        score(model, data.test, group.device, spread=group.map) if data.test else None
        for model in (net, data.baseline)
    )
    return Trained(net, run.folder, scores, baseline, data.baseline_name)


def _final_model(run: Run, group: ProcessGroup) -> torch.nn.Module:
    """The main process sends the weights: another machine may not see the file yet, or ever."""
    weights = group.on_main(lambda: read_checkpoint(run.folder / FINAL)[1])
    if group.is_main:
        return load(run.folder / FINAL)
    with generators.forked(group.device):
        net = run.build()
    net.load_state_dict(weights)
    net.trained_for = run.config.trained_for()
    return net.eval()


def output_folder(out: Source | None, config_name: str) -> Path:
    folder = Path("runs", config_name) if out is None else Path(out).expanduser()
    if folder.is_file():
        raise ValueError(f"{folder} is a file, but the output is a folder")
    return folder


def prepare(
    runs: Sequence[Run],
    redo: Sequence[str],
    device: torch.device,
    study: ExperimentConfig | None = None,
) -> DataModule:
    """Read the data that the runs share, and check them all. Nothing on disk changes."""
    one_of_each = {run.label: run for run in runs}
    for label in redo:
        if label not in one_of_each:
            raise unknown("label to redo", label, list(one_of_each))
    first = runs[0]
    data = read_data(study or first.config, first.scale, first.in_channels)
    for run in runs:
        if (run.scale, run.in_channels) != (first.scale, first.in_channels):
            raise ValueError(f"{run.label} and {first.label} differ in their scale or channels")
        data.for_run(run.config)
        if run.label not in redo:
            run.check(data.files)
    for label, run in one_of_each.items():
        if run.user_blocks and (idle := dry_run(run, data.for_run(run.config), device)):
            message = f"{label}: {idle[0]} gets no gradient, so it would never train"
            begun = any(each.folder.exists() for each in runs if each.label == label)
            if study and (label in redo or not begun):
                raise ValueError(f"{message}. Use it, or call requires_grad_(False) on it")
            note(message)
    return data
