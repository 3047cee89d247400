"""The images to score, each with all that its score depends on. They are read one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from restorers.data.datasets import Dataset
from restorers.data.pairs import Example, Pair, read_example
from restorers.tasks.base import Degradation, Task
from restorers.tasks.protocol import Protocol


@dataclass(frozen=True)
class Case:
    dataset: Dataset
    index: int
    task: Task
    protocol: Protocol
    degrade: Degradation | None
    example: Example | None = None
    """The decoded image, where it will be scored more than once."""

    @property
    def part(self) -> str:
        return self.dataset.parts[self.index] if self.dataset.parts else ""

    def read(self) -> Pair:
        example = self.example or read_example(self.dataset, self.index, self.task.decoding)
        ground_truth = example.ground_truth[:, :]
        if self.degrade and not example.views:
            degraded = self.degrade(ground_truth)
        else:
            degraded = np.dstack([view[:, :] for view in example.views])
        return Pair(example.name, example.path, degraded, ground_truth)


def cases_of(
    datasets: Sequence[Dataset],
    task: Task,
    protocol: Protocol,
    examples: Sequence[Sequence[Example]] = (),
) -> dict[str, list[Case]]:
    """By the dataset's name. It counts once for each of its test degradations, as `Set12 σ25`."""
    found = {}
    for number, dataset in enumerate(datasets):
        degradations = {"": None} if dataset.inputs else task.test_degradations(dataset)
        for suffix, degrade in degradations.items():
            found[dataset.name + suffix] = [
                Case(dataset, n, task, protocol, degrade, examples[number][n] if examples else None)
                for n in range(len(dataset.files))
            ]
    return found
