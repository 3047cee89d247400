"""Tasks with additive white Gaussian noise. Sigma is on the scale 0 to 255."""

from functools import partial
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from restorers.configs.fields import comma_separated
from restorers.data.datasets import Dataset, Split, find_ground_truth
from restorers.data.images import as_floats
from restorers.data.layouts import find_pairs, holds_pairs
from restorers.data.pairs import read_example
from restorers.tasks.base import Degradation, Task
from restorers.tasks.protocol import Protocol
from restorers.terminal import note

Sigmas = Annotated[list[Annotated[float, Field(ge=0, le=255)]], BeforeValidator(comma_separated)]
_PUBLISHED_SIGMAS = [15.0, 25.0, 50.0]


class Denoising(Task):
    """Gaussian denoising, as Restormer's scripts score it.

    Args:
        train_sigma: Two are a range, and any other number of them are levels to draw from.
        test_sigma: By default the training levels, or the published ones within their range.
    """

    name = "denoising"
    trains_on = "images, with noise"
    usual_sigmas: ClassVar[list[float]] = [0.0, 50.0]

    train_sigma: Sigmas = Field(default=[])
    test_sigma: Sigmas = Field(default=[])

    @model_validator(mode="after")
    def _check_sigmas(self) -> Self:
        if len(self.train_sigma) == 2 and self.train_sigma[0] > self.train_sigma[1]:
            raise ValueError("two numbers in train_sigma are a range: put the lower one first")
        if any(0 < sigma < 1 for sigma in (max(self.train_sigma, default=0), *self.test_sigma)):
            raise ValueError("a sigma is on the scale 0 to 255, as in 25, not on 0 to 1")
        return self

    @property
    def training_sigmas(self) -> list[float]:
        return self.train_sigma or self.usual_sigmas

    @property
    def scored_sigmas(self) -> list[float]:
        sigmas = self.training_sigmas
        if len(sigmas) == 2:
            low, high = sigmas
            sigmas = [sigma for sigma in _PUBLISHED_SIGMAS if low <= sigma <= high] or [high]
        return list(dict.fromkeys(self.test_sigma or sigmas))

    def degrade(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        levels = self.training_sigmas
        sigma = random.uniform(levels[0], levels[1]) if len(levels) == 2 else random.choice(levels)
        return self._noisy(image, random.standard_normal(image.shape, np.float32), float(sigma))

    def test_input(self, image: np.ndarray, sigma: float) -> np.ndarray:
        """What `np.random.seed(0)` before each image gives, as in the published scripts."""
        return self._noisy(image, np.random.RandomState(0).standard_normal(image.shape), sigma)

    def _noisy(self, image: np.ndarray, noise: np.ndarray, sigma: float) -> np.ndarray:
        noise *= sigma / 255
        noise += as_floats(image)
        return noise.astype(np.float32, copy=False)

    def test_degradations(self, dataset: Dataset) -> dict[str, Degradation]:
        first = read_example(dataset, 0, self.decoding).ground_truth[:, :]
        if self.channels == 3 and (first == first[..., :1]).all():
            note(
                f"{dataset.files[0]} is grey, and this model takes colour. It sees three noisy "
                "copies, so its score can't be compared with a grey denoiser's"
            )
        return {f" σ{x:g}": partial(self.test_input, sigma=x) for x in self.scored_sigmas}

    def identity(self) -> dict[str, Any]:
        return {"task": self.name, "train_sigma": self.training_sigmas}

    def record(self) -> dict[str, Any]:
        given = {"train_sigma": self.train_sigma} if self.train_sigma else {}
        return {"test_sigma": self.scored_sigmas, **given}

    def __str__(self) -> str:
        return {1: "grey ", 3: "colour ", None: ""}[self.channels] + "Gaussian denoising"


class AllInOne(Denoising):
    """Datasets of pairs, and of ground truth that gets noise, as in AirNet and PromptIR."""

    name = "all-in-one"
    balanced = True
    usual_sigmas = _PUBLISHED_SIGMAS

    def _noisy(self, image: np.ndarray, noise: np.ndarray, sigma: float) -> np.ndarray:
        return (image + noise * sigma).clip(0, 255).astype(np.uint8)  # truncated, as theirs is

    def find(self, source: str, split: Split) -> Dataset:
        return (find_pairs if holds_pairs(source, 1) else find_ground_truth)(source, split)

    @property
    def protocol(self) -> Protocol:
        return Protocol(rounded=False)

    def __str__(self) -> str:
        return "all-in-one restoration"
