"""What the trainer, the scorer and the diagnostics ask of a task."""

import zlib
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from restorers.configs.fields import Section
from restorers.data.datasets import Dataset, Split, find_ground_truth
from restorers.data.decoding import Decoding
from restorers.tasks.protocol import Protocol

Degradation = Callable[[np.ndarray], np.ndarray]
"""From (H, W, C) uint8 ground truth to a model's input: uint8, or floats with 1 for white."""

DUAL_CHANNELS = 6


class Task(Section):
    """A subclass needs a `name`, a `title` and `degrade`. Its own fields are its config keys.

    Those keys are kept in checkpoints and, unless they begin with `test_`, in a run's identity.

    Args:
        scale: The model's.
        channels: Those that the model takes, or None for each image's own.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    enlarges: ClassVar[bool | None] = False  # None: the scale may be 1 or more
    synthetic: ClassVar[bool] = True  # whether `degrade` makes inputs
    balanced: ClassVar[bool] = False  # whether degradations count alike, in batches and in a mean
    trains_on: ClassVar[str] = "images"
    usual_channels: ClassVar[int | None] = None  # for a model that doesn't say

    scale: int = 1
    channels: int | None = None

    def degrade(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """A training input, as a `Degradation` gives it, and `scale` times smaller.

        Args:
            image: A patch of ground truth, which must be left as it is.
            random: The only source of chance, so that a batch depends on its seed and step alone.
        """
        raise NotImplementedError

    def degrade_repeatably(self, image: np.ndarray) -> np.ndarray:
        """As training would, from a seed that the pixels decide."""
        return self.degrade(image, np.random.default_rng(zlib.crc32(image.tobytes())))

    def test_degradations(self, dataset: Dataset) -> dict[str, Degradation]:
        """A dataset without inputs is scored once for each, with the key after its name."""
        return {"": self.degrade_repeatably}

    def find(self, source: str, split: Split) -> Dataset:
        return find_ground_truth(source, split)

    @property
    def decoding(self) -> Decoding:
        """Of the ground truth."""
        return Decoding(self.channels, scale=self.scale)

    @property
    def protocol(self) -> Protocol:
        return Protocol(border=self.scale, on_luma=True) if self.scale > 1 else Protocol()

    def check_model(self) -> None:
        if self.enlarges and self.scale == 1:  # it would be handed the ground truth
            raise ValueError(
                f"the task is {self.name}, but this model's scale is 1: "
                "name its task, such as denoising or pairs"
            )
        if self.enlarges is False and self.scale != 1:
            raise ValueError(f"{self.name} needs a model whose scale is 1, not {self.scale}")
        if self.channels not in (None, 1, 3, self.usual_channels):
            hint = ": its task is dual-pixel" * (self.channels == DUAL_CHANNELS)
            raise ValueError(
                f"images have 1 or 3 channels, but the model takes {self.channels}{hint}"
            )

    def settings(self) -> dict[str, Any]:
        """The values of its config keys."""
        return self.model_dump(mode="json", exclude=set(Task.model_fields))

    def identity(self) -> dict[str, Any]:
        """What decides the weights."""
        decisive = {k: v for k, v in self.settings().items() if not k.startswith("test_")}
        return {"task": self.name, **decisive}

    def record(self) -> dict[str, Any]:
        """The keys that a checkpoint keeps."""
        return self.settings()

    def __str__(self) -> str:
        return f"×{self.scale} {self.title}" if self.scale > 1 else self.title
