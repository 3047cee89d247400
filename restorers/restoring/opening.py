"""From what a user gives as MODEL to a module and its scale."""

import copy
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from restorers.acceleration import uncompiled, unoptimized
from restorers.data.sets import Source
from restorers.models.baselines import BICUBIC, IDENTITY, Bicubic, Identity
from restorers.models.checkpoint import load


def open_model(
    model: nn.Module | Source, scale: int | None, blocks: str | Sequence[str]
) -> tuple[nn.Module, int]:
    """The module, with weights in float32, and its scale."""
    net: Any
    if isinstance(model, nn.Module):
        net = unoptimized(uncompiled(model))
    elif not isinstance(model, str | os.PathLike):
        raise TypeError(
            f"the model must be a torch.nn.Module or a path, not a {type(model).__name__}. "
            "From spandrel's loader, pass its `.model`"
        )
    elif str(model).lower() == BICUBIC:
        if scale is None:
            raise ValueError("bicubic needs a scale, such as --scale 4")
        net = Bicubic(scale)
    elif str(model).lower() == IDENTITY:
        if scale not in (None, 1):
            raise ValueError(f"identity keeps the size: for a scale of {scale}, use bicubic")
        net = Identity()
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
