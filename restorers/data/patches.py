"""Training batches. Each is a pure function of the seed and the step."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import cv2
import numpy as np
import torch
from torch import Tensor

from restorers.data.pairs import Pair

Batch = tuple[Tensor, Tensor]

_BATCHES_AHEAD = 16


class Patches:
    """Random square crops, flipped and turned, from the pairs that are large enough."""

    def __init__(self, pairs: Sequence[Pair], patch_size: int, batch_size: int) -> None:
        self.pairs = [pair for pair in pairs if min(pair.degraded.shape[:2]) >= patch_size]
        self.skipped = [pair for pair in pairs if min(pair.degraded.shape[:2]) < patch_size]
        if not self.pairs:
            largest = max(min(pair.degraded.shape[:2]) for pair in pairs)
            raise ValueError(
                f"patch_size {patch_size} fits none of the training images: it is measured on "
                f"the degraded input, where the most that fits is {largest}"
            )
        self.patch_size = patch_size
        self.batch_size = batch_size
        self._corners = np.array([pair.degraded.shape[:2] for pair in self.pairs]) - patch_size + 1

    def batch(self, seed: int, step: int) -> Batch:
        """Degraded and clean patches, as (B, C, H, W) uint8 with the channels last in memory."""
        random = np.random.default_rng([seed, step])
        chosen = random.integers(len(self.pairs), size=self.batch_size)
        corners = random.integers(self._corners[chosen]).tolist()
        orientations = random.integers(8, size=self.batch_size).tolist()

        def crops(images: list[np.ndarray], zoom: int) -> Tensor:
            size = self.patch_size * zoom
            batch = np.empty((len(images), size, size, images[0].shape[2]), images[0].dtype)
            for out, image, (y, x), turn in zip(batch, images, corners, orientations, strict=True):
                _orient(image[y * zoom : y * zoom + size, x * zoom : x * zoom + size], turn, out)
            return torch.from_numpy(batch).permute(0, 3, 1, 2)

        pairs = [self.pairs[index] for index in chosen]
        scale = len(pairs[0].clean) // len(pairs[0].degraded)
        return crops([p.degraded for p in pairs], 1), crops([p.clean for p in pairs], scale)


def _orient(patch: np.ndarray, orientation: int, out: np.ndarray) -> None:
    """One of the eight flips and turns. OpenCV is many times faster at this than NumPy."""
    transposed, flip = divmod(orientation, 4)
    if transposed:
        patch = cv2.transpose(patch).reshape(out.shape)
    if flip == 3:
        out[:] = patch
    else:
        cv2.flip(patch, flip - 1, out)


def prefetch(
    make: Callable[[int], Batch], steps: Iterable[int], device: torch.device
) -> Iterator[Batch]:
    """The batch of each step on `device`. For a GPU, a thread makes them ahead of time."""
    if device.type == "cpu":  # the cores are the model's, and a step dwarfs its batch
        yield from map(make, steps)
        return
    for degraded, clean in made_ahead(make, steps):
        # Pinned here: a CUDA call from the loader's thread could disturb a graph's capture.
        yield (
            degraded.pin_memory().to(device, non_blocking=True),
            clean.pin_memory().to(device, non_blocking=True),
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
