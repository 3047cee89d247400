"""An experiment's images, read and checked before the first step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from torch import nn

from restorers.data.datasets import Dataset, find_datasets
from restorers.data.overlap import overlaps
from restorers.data.pairs import Example, read_examples
from restorers.data.patches import Batch, Patches
from restorers.evaluation.cases import Case, cases_of
from restorers.models.baselines import BICUBIC, IDENTITY, Bicubic, Identity
from restorers.tasks.base import Degradation, Task
from restorers.terminal import note
from restorers.training.config import ExperimentConfig


@dataclass(frozen=True)
class DataModule:
    task: Task
    files: list[str]  # each training image's name and digest, in the order they are drawn from
    groups: list[list[Example]]  # the training images, by their degradation
    stages: dict[int, Patches]  # by first step
    validation: dict[str, list[Case]]
    test: dict[str, list[Case]]

    def for_run(self, config: ExperimentConfig) -> "DataModule":
        """The same images, in the patches of a run that may have sizes of its own."""
        sizes = [(start, x.patch_size, x.batch_size) for start, x in self.stages.items()]
        if sizes == [(x.start, x.patch_size, x.batch_size) for x in config.all_stages]:
            return self
        return replace(self, stages=_stages(config, self.task, self.groups))

    def stage(self, step: int) -> Patches:
        return self.stages[max(start for start in self.stages if start <= step)]

    def batch(self, seed: int, step: int, samples: slice = slice(None)) -> Batch:
        """Only `samples` of the step's batch are made."""
        return self.stage(step).batch(seed, step, samples)

    @property
    def baseline(self) -> nn.Module:
        """What scores the input itself."""
        scale, channels = self.task.scale, self.task.channels or 3
        return Bicubic(scale, channels) if scale > 1 else Identity(channels)

    @property
    def baseline_name(self) -> str:
        return BICUBIC if self.task.scale > 1 else IDENTITY

    @property
    def degrade(self) -> Degradation | None:
        """None if inputs only come from files."""
        return self.task.degrade_repeatably if self.task.synthetic else None


def read_data(config: ExperimentConfig, scale: int, channels: int) -> DataModule:
    task = config.task_for(scale, channels)
    training = find_datasets(config.data, "train", task.find)
    validation = find_datasets(config.val_data, "val", task.find)
    test = find_datasets(config.test_data, "test", task.find)
    quick, full = config.protocol(task, networks=False), config.protocol(task, networks=bool(test))
    note(f"Training data: {', '.join(_described(dataset, task) for dataset in training)}")
    examples = read_examples([*training, *validation, *test], task.decoding)
    trained_on, held_out = examples[: len(training)], examples[len(training) :]
    validated_on, tested_on = held_out[: len(validation)], held_out[len(validation) :]
    for protocol, datasets in ((quick, validated_on), (full, tested_on)):
        for example in chain(*datasets):
            protocol.check(example.path, example.ground_truth.shape)
    everything = list(chain(*trained_on))
    _check_overlap(everything, list(chain(*held_out)), config.allow_overlap)
    groups = _by_degradation(trained_on) if task.balanced else [everything]
    return DataModule(
        task,
        [f"{each.name}:{'+'.join(each.digests)}" for each in everything],
        groups,
        _stages(config, task, groups),
        cases_of(validation, task, quick, validated_on),
        cases_of(test, task, full, tested_on),
    )


def _described(dataset: Dataset, task: Task) -> str:
    kind = "pairs" if dataset.inputs else task.trains_on
    return f"{dataset.name} ({len(dataset.files)} {kind})"


def _check_overlap(training: list[Example], held_out: list[Example], allowed: bool) -> None:
    """Two datasets may be allowed to share pictures. One file on both sides is a missing split."""
    files = {example.path for example in training}
    if twice := next((each.path for each in held_out if each.path in files), None):
        raise ValueError(
            f"the held-out image {twice} is in the training data too: give the two sides "
            "different folders, or split a dataset of pairs into train and test"
        )
    if found := list(overlaps(training, held_out)):
        if not allowed:
            raise ValueError(
                f"{found[0]} ({len(found)} in all): remove it, or set allow_overlap: true"
            )
        note(f"Overlap allowed, for {len(found)} in all: {found[0]}")


def _by_degradation(datasets: Sequence[list[Example]]) -> list[list[Example]]:
    """The datasets that get noise count as one, and each dataset of pairs as another."""
    noisy = [example for examples in datasets for example in examples if not example.views]
    return [noisy] * bool(noisy) + [examples for examples in datasets if examples[0].views]


def _stages(
    config: ExperimentConfig, task: Task, groups: list[list[Example]]
) -> dict[int, Patches]:
    stages = {}
    for stage in config.all_stages:
        where = f"from step {stage.start} on, " if stage.start else ""
        try:
            patches = Patches(
                groups, stage.patch_size, stage.batch_size, task.degrade, config.mixup
            )
        except ValueError as error:
            raise ValueError(f"{where}{error}") from None
        if skipped := patches.skipped:
            note(
                f"Skipping {where}{len(skipped)} of {sum(map(len, groups))} training images with "
                f"a side under {stage.patch_size * task.scale} pixels, such as {skipped[0].name}"
            )
        stages[stage.start] = patches
    return stages
