"""Ground truth with its inputs, wherever the pixels are kept."""

import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from attnzoo.folders import cache_root
from restorers.data.cache import CacheError, Entry
from restorers.data.datasets import Dataset, readable
from restorers.data.decoding import Decoded, Decoding, Pixels
from restorers.devices import free_memory
from restorers.terminal import note, track

_MOST_PIXELS_IN_MEMORY = 100_000_000
_SPARE_MEMORY = 2 * 2**30

Reader = Callable[[Path, Decoding], Decoded]


@dataclass(frozen=True)
class Example:
    """Ground truth and its inputs: none where a degradation makes them, and two for dual pixels."""

    name: str
    path: Path
    ground_truth: Pixels
    views: tuple[Pixels, ...]
    digests: tuple[str, ...]  # of the ground truth, then of the inputs that came from files
    detail: np.ndarray
    scale: int

    @property
    def input_size(self) -> tuple[int, ...]:
        return tuple(side // self.scale for side in self.ground_truth.shape[:2])


@dataclass(frozen=True)
class Pair:
    """Two (H, W, C) images: of 8 or 16 bits or, with noise that is not clipped, floats."""

    name: str
    path: Path
    degraded: np.ndarray
    ground_truth: np.ndarray

    def __post_init__(self) -> None:
        # This name goes into reports. An example's is part of a run's identity, and stays as it is.
        object.__setattr__(self, "name", readable(self.name))


def read_example(
    dataset: Dataset, index: int, decoding: Decoding, read: Reader = lambda path, how: how(path)
) -> Example:
    path, inputs = dataset.files[index], dataset.inputs[index] if dataset.inputs else ()
    decoded = read(path, decoding)
    truth, *shrunk = decoded.images
    given = [read(file, _of_inputs(replace(decoding, channels=truth.shape[2]))) for file in inputs]
    for file, view in zip(inputs, given, strict=True):
        size, wanted = (
            view.images[0].shape[1::-1],
            [n // decoding.scale for n in truth.shape[1::-1]],
        )
        if list(size) != wanted:
            raise ValueError(
                f"{file} is {size[0]}×{size[1]}, but at a scale of {decoding.scale} its ground "
                f"truth, {path}, calls for {wanted[0]}×{wanted[1]}"
            )
    name = (inputs or [path])[0].relative_to(dataset.folder).as_posix()
    views = (*shrunk, *(view.images[0] for view in given))
    digests = tuple(each.digest for each in (decoded, *given))
    return Example(name, path, truth, views, digests, decoded.detail, decoding.scale)


def read_examples(datasets: Sequence[Dataset], decoding: Decoding) -> list[list[Example]]:
    """Each dataset's examples. Few are held in memory, and many in the cache on disk."""
    files = {
        path: how
        for dataset in datasets
        for paths, how in (
            *((inputs, _of_inputs(decoding)) for inputs in dataset.inputs),
            (dataset.files, decoding),
        )
        for path in paths
    }
    many = any(total > _MOST_PIXELS_IN_MEMORY for total in accumulate(_pixel_counts(files)))
    read: Reader = cache(_Cached() if many else lambda path, how: how(path))
    order = list(files.items())
    if many:  # so that processes which start together share the work, and seldom wait
        random.Random().shuffle(order)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(track(pool.map(lambda item: read(*item), order), "reading images", len(order)))
    return [
        [read_example(dataset, index, decoding, read) for index in range(len(dataset.files))]
        for dataset in datasets
    ]


def _of_inputs(decoding: Decoding) -> Decoding:
    return replace(decoding, scale=1, original=False)


def _pixel_counts(files: dict[Path, Decoding]) -> Iterator[int]:
    for path in files:
        with suppress(Exception), Image.open(path) as image:  # decoding names what is wrong
            yield image.width * image.height


class _Cached:
    """Reads through the cache. Without one that can be written, memory serves while it lasts."""

    def __init__(self) -> None:
        self.failure: str | None = None
        note(f"The decoded images are kept in {cache_root()} (ATTNZOO_CACHE)")

    def __call__(self, path: Path, decoding: Decoding) -> Decoded:
        entry = Entry.of(path, decoding)
        if self.failure is None or entry.is_written:
            try:
                return entry.open()
            except CacheError as error:
                self.failure = f"{cache_root()} can't be written ({error.strerror})"
                note(f"{self.failure}, so the remaining images are held in memory")
        if free_memory() < _SPARE_MEMORY:
            raise ValueError(
                f"{self.failure}, and the images don't fit in memory: "
                "set ATTNZOO_CACHE to a folder with room for them"
            )
        return decoding(path)
