"""The photos on which models are measured. They are fixed, so that figures compare."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from restorers.data.datasets import find_datasets
from restorers.data.images import as_floats, read_image, with_channels
from restorers.data.resize import downscale
from restorers.tasks import Denoising
from restorers.tasks.base import Degradation


@cache
def _ground_truth() -> tuple[np.ndarray, ...]:
    datasets = find_datasets(["photos-test", "photos-train"])
    files = [file for images in datasets for file in images.files]
    # The cat comes first, since its middle has detail at every scale.
    return tuple(map(read_image, sorted(files, key=lambda file: file.stem != "chelsea")))


def photos(
    channels: int, scale: int = 1, degrade: Degradation | None = None, count: int | None = None
) -> list[Tensor]:
    """The default photos as a model's (C, H, W) inputs: through `degrade`, or made smaller."""
    inputs = []
    for photo in _ground_truth()[:count]:
        height, width = (side - side % scale for side in photo.shape[:2])
        image = with_channels(photo[:height, :width], 1 if channels == 1 else 3).copy()
        if degrade is not None:
            image = degrade(image)
        elif scale > 1:
            image = downscale(image, scale)
        inputs.append(as_input(image, channels))
    return inputs


def with_noise(sigma: float, scale: int) -> Degradation:
    """Shrinks by `scale`, then adds Gaussian noise."""
    if not (sigma == 0 or 1 <= sigma <= 255):
        raise ValueError(f"a sigma is on the scale 0 to 255, as in 25, not {sigma}")
    return lambda x: Denoising().test_input(downscale(x, scale) if scale > 1 else x, sigma)


def as_input(image: np.ndarray, channels: int) -> Tensor:
    """(H, W, C) pixels as (`channels`, H, W) floats. Further channels repeat the first ones."""
    planes = torch.from_numpy(as_floats(image).copy()).permute(2, 0, 1)
    return planes[torch.arange(channels) % len(planes)]


def crop(image: Tensor, height: int, width: int) -> Tensor:
    """The middle of a (C, H, W) image, as a batch of one. An image too small is mirrored."""
    for axis, side in ((1, height), (2, width)):
        while image.shape[axis] < side:
            image = torch.cat([image, image.flip(axis)], axis)
        image = image.narrow(axis, (image.shape[axis] - side) // 2, side)
    return image[None]


def patches(images: list[Tensor], count: int, side: int, seed: int) -> Tensor:
    """`count` squares, from each image in turn. Images of the same sizes give the same places."""
    generator, found = np.random.default_rng(seed), []
    for index in range(count):
        image = images[index % len(images)]
        top, left = (generator.integers(length - side + 1) for length in image.shape[1:])
        found.append(image[:, top : top + side, left : left + side])
    return torch.stack(found)
