"""Scores a model on sets of images. Validation, `eval` and the ablation all come through here."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import nn

from attnzoo.counting import evaluating
from restorers.configs.schema import BICUBIC
from restorers.data.pairs import Pair, read_pair
from restorers.data.resize import Bicubic
from restorers.data.sets import Source, find_sets
from restorers.devices import Device, pick_device, true_float32
from restorers.evaluation.protocol import Protocol
from restorers.models.checkpoint import load
from restorers.terminal import progress_bars


@dataclass(frozen=True)
class ImageScore:
    name: str
    psnr: float
    ssim: float


@dataclass(frozen=True)
class SetScore:
    """The mean over a set's images."""

    name: str
    psnr: float
    ssim: float
    images: list[ImageScore]


@dataclass(frozen=True)
class Evaluation:
    """The mean over the sets."""

    psnr: float
    ssim: float
    scale: int
    protocol: str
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
    net: Any
    if isinstance(model, nn.Module):
        net = getattr(model, "_orig_mod", model)  # what torch.compile wraps
        device = device or next((weight.device for weight in model.parameters()), None)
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
    device = pick_device(device)
    with progress_bars() as bars:
        task = bars.add_task("scoring", total=sum(len(images.files) for images in sets))

        def pairs(index: int) -> Iterable[Pair]:  # one image in memory at a time
            for path in sets[index].files:
                yield read_pair(sets[index], path, own_scale, getattr(net, "in_channels", 3))
                bars.advance(task)

        named = {images.name: pairs(index) for index, images in enumerate(sets)}
        return score(net.to(device), named, own_scale, device)


def score(
    net: nn.Module, sets: Mapping[str, Iterable[Pair]], scale: int, device: torch.device
) -> Evaluation:
    protocol = Protocol.super_resolution(scale)
    with evaluating(net):
        scores = [_score_set(net, name, pairs, protocol, device) for name, pairs in sets.items()]
    return Evaluation(*_means(scores), scale, str(protocol), scores)


def _score_set(
    net: nn.Module, name: str, pairs: Iterable[Pair], protocol: Protocol, device: torch.device
) -> SetScore:
    images = []
    for pair in pairs:
        protocol.check(pair)
        restored = _restore(net, pair.degraded, device)
        if not np.isfinite(restored).all():
            raise FloatingPointError(f"the model's output for {pair.path} is not finite")
        images.append(ImageScore(pair.name, *protocol.score(restored, pair.clean)))
    return SetScore(name, *_means(images), images)


def _restore(net: nn.Module, degraded: np.ndarray, device: torch.device) -> np.ndarray:
    image = torch.from_numpy(degraded).to(device).permute(2, 0, 1)[None] / 255
    with torch.no_grad(), true_float32(device):
        # The class's own forward: `optimize` puts a bfloat16 one on the instance.
        return type(net).forward(net, image)[0].permute(1, 2, 0).cpu().numpy()


def _means(scores: Sequence[ImageScore] | Sequence[SetScore]) -> tuple[float, float]:
    return fmean(each.psnr for each in scores), fmean(each.ssim for each in scores)
