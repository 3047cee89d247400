"""Where a model looks: the pixels behind one output pixel, and TEA's offsets."""

from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnzoo.blocks.adaptive import Offsets
from attnzoo.ops.resample import predict_offsets
from restorers.diagnostics.probe import Model, measuring, probed


class LayerOffsets(NamedTuple):
    """Where each key and value is read from: (H, W, 2) of (dy, dx), in the map's pixels."""

    keys: np.ndarray
    values: np.ndarray

    @property
    def spread(self) -> float:
        """Their standard deviation over the map. A constant offset adapts to nothing."""
        return float(np.std([self.keys, self.values], axis=(1, 2)).mean())


@torch.inference_mode(False)
def dependence(model: Model, image: Tensor, pixel: tuple[int, int]) -> np.ndarray:
    """(H, W): the length of the gradient of one output pixel, for each pixel of the image.

    Args:
        model: A module from images to images.
        image: (1, C, H, W).
        pixel: A row and a column of `image`.
    """
    check_pixel(pixel, image)
    probe = probed(model)
    row, column = (probe.scale * place + probe.scale // 2 for place in pixel)
    with measuring(probe.net, probe.device), torch.enable_grad():
        image = image.detach().to(probe.dtype, copy=True).requires_grad_()
        output = probe(image)[0, :, row, column]
        # Unequal weights, since a normalised output has a constant sum.
        mixed = output @ torch.arange(len(output)).cos().to(output)
        (gradient,) = torch.autograd.grad(mixed, image)
    return gradient[0].double().norm(dim=0).cpu().numpy()


def check_pixel(pixel: tuple[int, int], image: Tensor) -> None:
    height, width = image.shape[2:]
    if not (0 <= pixel[0] < height and 0 <= pixel[1] < width):
        raise ValueError(f"the pixel {pixel} is outside the image of {height} rows by {width}")


@torch.no_grad()
def learned_offsets(model: Model, image: Tensor) -> dict[str, LayerOffsets]:
    """Those of each `adaptive` or `tea` block, by the block's name.

    Args:
        model, image: As for `dependence`.
    """
    probe, found = probed(model), {}

    def keep(name: str, module: Offsets, inputs: tuple[Tensor, Tensor]) -> None:
        pairs = zip(inputs, (module.key, module.value), strict=True)
        maps = (predict_offsets(x, weight, module.radius)[0].cpu().numpy() for x, weight in pairs)
        found[name.rpartition(".")[0]] = LayerOffsets(*maps)

    with ExitStack() as hooks:
        for name, module in probe.net.named_modules():
            if isinstance(module, Offsets):
                hooks.enter_context(module.register_forward_pre_hook(partial(keep, name)))
        probe(image)
    return found
