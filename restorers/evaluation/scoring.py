"""Scores a model on sets of images. Validation, `eval` and the ablation all come through here."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import nn

from attnzoo.counting import evaluating
from restorers.configs.schema import BICUBIC
from restorers.data.pairs import Pair, read_pair
from restorers.data.resize import Bicubic
from restorers.data.sets import Source, find_sets
from restorers.devices import Device, pick_device
from restorers.evaluation.protocol import Protocol
from restorers.models.checkpoint import load
from restorers.restoring.inference import Inference
from restorers.terminal import note, progress_bars


@dataclass(frozen=True)
class ImageScore:
    name: str
    psnr: float
    ssim: float
    tiles: int


@dataclass(frozen=True)
class SetScore:
    """The mean over a set's images."""

    name: str
    psnr: float
    ssim: float
    tiled: int
    images: list[ImageScore]


@dataclass(frozen=True)
class Evaluation:
    """The mean over the sets."""

    psnr: float
    ssim: float
    scale: int
    protocol: str
    tiled: int
    """How many images were too large to run whole."""
    sets: list[SetScore]


def evaluate(
    model: nn.Module | Source,
    data: Source | Sequence[Source],
    *,
    scale: int | None = None,
    blocks: str | Sequence[str] = (),
    device: Device = None,
) -> Evaluation:
    """Score a restorer, a checkpoint, a run's folder or "bicubic" under the published protocol.

    A module is scored where it is, unless `device` is given.
    """
    sets = find_sets(data)
    if not sets:
        raise ValueError("no data to score on")
    net, own_scale = open_model(model, scale, blocks)
    if isinstance(model, nn.Module):
        device = device or next((weight.device for weight in model.parameters()), None)
    device = pick_device(device)
    with progress_bars() as bars:
        task = bars.add_task("scoring", total=sum(len(images.files) for images in sets))

        def pairs(index: int) -> Iterable[Pair]:  # one image in memory at a time
            for path in sets[index].files:
                yield read_pair(sets[index], path, own_scale, getattr(net, "in_channels", 3))
                bars.advance(task)

        named = {images.name: pairs(index) for index, images in enumerate(sets)}
        return score(net.to(device), named, own_scale, device)


def open_model(
    model: nn.Module | Source, scale: int | None, blocks: str | Sequence[str]
) -> tuple[nn.Module, int]:
    """The module, with weights in float32, and its scale."""
    net: Any
    if isinstance(model, nn.Module):
        net = getattr(model, "_orig_mod", model)  # what torch.compile wraps
    elif not isinstance(model, str | os.PathLike):
        raise TypeError(
            f"the model must be a torch.nn.Module or a path, not a {type(model).__name__}. "
            "From spandrel's loader, pass its `.model`"
        )
    elif str(model).lower() == BICUBIC:
        if scale is None:
            raise ValueError("bicubic needs a scale, such as --scale 4")
        net = Bicubic(scale)
    else:
        net = load(model, blocks=blocks)
    own_scale = getattr(net, "scale", scale)
    if own_scale is None:
        raise ValueError("the model has no `scale` attribute: pass scale=")
    if scale not in (None, own_scale):
        raise ValueError(f"the model upscales by {own_scale}, not by {scale}")
    if any(weight.dtype != torch.float32 for weight in net.parameters()):
        net = copy.deepcopy(net).float()
    return net, own_scale


def score(
    net: nn.Module, sets: Mapping[str, Iterable[Pair]], scale: int, device: torch.device
) -> Evaluation:
    protocol = Protocol.super_resolution(scale)
    inference = Inference(net, scale, device)
    with evaluating(net):
        scores = [_score_set(inference, name, pairs, protocol) for name, pairs in sets.items()]
    tiled = sum(each.tiled for each in scores)
    words = f"{protocol}; images tiled to fit in memory: {tiled}" if tiled else str(protocol)
    return Evaluation(*_means(scores), scale, words, tiled, scores)


def _score_set(
    inference: Inference, name: str, pairs: Iterable[Pair], protocol: Protocol
) -> SetScore:
    images = []
    for pair in pairs:
        protocol.check(pair)
        try:
            output = inference(pair.degraded)
        except FloatingPointError:
            raise FloatingPointError(f"the model's output for {pair.path} is not finite") from None
        if output.tiles > 1:
            note(f"{pair.path} was cut into {output.tiles} tiles to fit, which changes its score")
        images.append(
            ImageScore(pair.name, *protocol.score(output.pixels, pair.clean), output.tiles)
        )
    return SetScore(name, *_means(images), sum(image.tiles > 1 for image in images), images)


def _means(scores: Sequence[ImageScore] | Sequence[SetScore]) -> tuple[float, float]:
    return fmean(each.psnr for each in scores), fmean(each.ssim for each in scores)
