"""Training batches. Each is a pure function of the seed and the step."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import cv2
import numpy as np
import torch
from torch import Tensor

from restorers.data.decoding import Pixels
from restorers.data.images import as_floats
from restorers.data.pairs import Example

Batch = tuple[Tensor, Tensor]

_BATCHES_AHEAD = 16


class Patches:
    """Random square crops, flipped and rotated, from the examples that are large enough.

    Each of the `groups` gets an equal share of the samples. With `mixup`, every second batch, on
    average, is blended with itself in another order, at a weight drawn from Beta(mixup, mixup).
    """

    def __init__(
        self,
        groups: Sequence[Sequence[Example]],
        patch_size: int,
        batch_size: int,
        degrade: Callable[[np.ndarray, np.random.Generator], np.ndarray] | None = None,
        mixup: float | None = None,
    ) -> None:
        fitting = [[x for x in group if min(x.input_size) >= patch_size] for group in groups]
        self.skipped = [x for group in groups for x in group if min(x.input_size) < patch_size]
        for group, fit in zip(groups, fitting, strict=True):
            if not fit:
                which = f" of the dataset that holds {group[0].path}" if len(groups) > 1 else ""
                raise ValueError(
                    f"patch_size {patch_size} fits none of the training images{which}: it is "
                    "measured on the degraded input, where the most that fits is "
                    f"{max(min(x.input_size) for x in group)}"
                )
        self.examples = [example for fit in fitting for example in fit]
        self.patch_size, self.batch_size = patch_size, batch_size
        self.degrade, self.mixup = degrade, mixup
        self._bounds = np.cumsum([0, *map(len, fitting)])
        self._corners = np.array([x.input_size for x in self.examples]) - patch_size + 1

    def batch(self, seed: int, step: int, samples: slice = slice(None)) -> Batch:
        """Inputs and their ground truth, as (B, C, H, W) with the channels last in memory.

        Both are uint8 if that loses nothing at any step, and else float32 with 1 for white.
        """
        random, count = np.random.default_rng([seed, step]), self.batch_size
        if len(self._bounds) == 2:
            chosen = random.integers(len(self.examples), size=count)
        else:
            groups = random.integers(len(self._bounds) - 1, size=count)
            chosen = random.integers(self._bounds[groups], self._bounds[groups + 1])
        corners = random.integers(self._corners[chosen]).tolist()
        orientations = random.integers(8, size=count).tolist()
        degradation_seeds = random.integers(2**63, size=count).tolist()

        @cache
        def sample(n: int) -> tuple[np.ndarray, np.ndarray]:
            example = self.examples[chosen[n]]
            return self._sample(example, corners[n], orientations[n], degradation_seeds[n])

        # An empty slice still has the batch's type and sides.
        wanted = range(count)[samples]
        pairs: list[Sequence[np.ndarray]] = [sample(n) for n in wanted or [0]]
        if self.mixup and random.random() < 0.5:
            weight, partners = random.beta(self.mixup, self.mixup), random.permutation(count)
            pairs = [
                [weight * x + (1 - weight) * y for x, y in zip(a, sample(b), strict=True)]
                for a, b in zip(pairs, partners[wanted or [0]].tolist(), strict=True)
            ]
        degraded, ground_truth = (
            torch.from_numpy(np.stack(side)[: len(wanted)]).permute(0, 3, 1, 2)
            for side in zip(*pairs, strict=True)
        )
        return degraded, ground_truth

    def _sample(
        self, example: Example, corner: list[int], orientation: int, degradation_seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        def crop(image: Pixels) -> np.ndarray:
            zoom = image.shape[0] // example.input_size[0]
            rows, columns = (slice(x * zoom, (x + self.patch_size) * zoom) for x in corner)
            return _oriented(image[rows, columns], orientation)

        ground_truth = crop(example.ground_truth)
        if self.degrade and not example.views:
            degraded = self.degrade(ground_truth, np.random.default_rng(degradation_seed))
        else:
            views = [crop(view) for view in example.views]
            degraded = np.dstack(views) if views[1:] else views[0]
        if self.mixup or degraded.dtype != np.uint8:
            return as_floats(degraded), as_floats(ground_truth)
        return degraded, ground_truth


def _oriented(patch: np.ndarray, orientation: int) -> np.ndarray:
    """One of the eight flips and rotations. OpenCV is many times faster at this than NumPy."""
    transposed, flip = divmod(orientation, 4)
    rotated = cv2.transpose(patch) if transposed else patch
    return (rotated if flip == 3 else cv2.flip(rotated, flip - 1)).reshape(patch.shape)


def prefetch(
    make: Callable[[int], Batch], steps: Iterable[int], device: torch.device
) -> Iterator[Batch]:
    """The batch of each step on `device`. For a GPU, a thread makes them ahead of time."""
    if device.type == "cpu":  # the cores are the model's, and a step dwarfs its batch
        yield from map(make, steps)
        return
    for degraded, ground_truth in made_ahead(make, steps):
        # Pinned here: a CUDA call from the loader's thread could disturb a graph's capture.
        yield (
            degraded.pin_memory().to(device, non_blocking=True),
            ground_truth.pin_memory().to(device, non_blocking=True),
        )


def made_ahead(make: Callable[[int], Batch], steps: Iterable[int]) -> Iterator[Batch]:
    pending: deque[Future[Batch]] = deque()
    with ThreadPoolExecutor(1) as pool:  # more threads only contend for the interpreter
        for step in steps:
            pending.append(pool.submit(make, step))
            if len(pending) > _BATCHES_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
