"""The images to score, each with all that its score depends on. They are read one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from restorers.data.pairs import Example, Pair, read_example
from restorers.data.sets import ImageSet
from restorers.tasks.base import Degradation, Task
from restorers.tasks.protocol import Protocol


@dataclass(frozen=True)
class Case:
    images: ImageSet
    index: int
    task: Task
    protocol: Protocol
    degrade: Degradation | None
    example: Example | None = None
    """The decoded image, where it will be scored more than once."""

    @property
    def part(self) -> str:
        return self.images.parts[self.index] if self.images.parts else ""

    def read(self) -> Pair:
        example = self.example or read_example(self.images, self.index, self.task.decoding)
        clean = example.clean[:, :]
        if self.degrade and not example.views:
            degraded = self.degrade(clean)
        else:
            degraded = np.dstack([view[:, :] for view in example.views])
        return Pair(example.name, example.path, degraded, clean)


def cases_of(
    sets: Sequence[ImageSet],
    task: Task,
    protocol: Protocol,
    examples: Sequence[Sequence[Example]] = (),
) -> dict[str, list[Case]]:
    """By the set's name. It counts once for each of its test degradations, as `Set12 σ25`."""
    found = {}
    for number, images in enumerate(sets):
        degradations = {"": None} if images.inputs else task.test_degradations(images)
        for suffix, degrade in degradations.items():
            found[images.name + suffix] = [
                Case(images, n, task, protocol, degrade, examples[number][n] if examples else None)
                for n in range(len(images.files))
            ]
    return found
