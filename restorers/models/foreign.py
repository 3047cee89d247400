"""From a file that other code wrote to a restorer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import attnzoo
from restorers.models import official, spandrel_model
from restorers.models.assembling import loading, with_weights
from restorers.models.base import Restorer
from restorers.models.limits import within_limits
from restorers.models.presets import backbone_defaults
from restorers.models.weight_files import State, count, read_weights
from restorers.terminal import note

# What trainers state and no weight reveals. Their other arguments may differ from spandrel's.
_HIDDEN = (
    *("img_range", "mean", "rgb_range", "conv_scale", "res_scale", "qk_scale"),
    *("num_head", "window_size", "category_size"),
)
_FAR = 0.02  # of an output from its input, on average; sound models come within 0.003
_SIDE = 32


def load_foreign(file: Path, options: Mapping[str, Any]) -> Restorer:
    """SwinIR and Restormer become our presets, whose every layer is fused."""
    states, stated = read_weights(file)
    stated.setdefault("mean", stated.get("rgb_mean"))
    stated = {key: stated[key] for key in _HIDDEN if stated.get(key) is not None}
    with loading(file):
        net = _as_preset(states, stated, options) or _by_spandrel(states, stated, options)
        _warn_if_far(net.eval(), file)
    return net


def _as_preset(
    states: list[State], stated: Mapping[str, Any], options: Mapping[str, Any]
) -> Restorer | None:
    found = next(filter(None, map(official.convert, states)), None)
    if found is None or "qk_scale" in stated:
        return None
    config, weights = found
    config |= {key: stated[key] for key in backbone_defaults(config["preset"]) if key in stated}
    return with_weights(config, weights, options)


def _by_spandrel(
    states: list[State], stated: Mapping[str, Any], options: Mapping[str, Any]
) -> Restorer:
    for state in states:
        if architecture := spandrel_model.architecture_of(state):
            break
    else:
        raise ValueError(
            "it was not written by restorers.save, and spandrel doesn't know its architecture. "
            f"SRFormer and a few others need the non-commercial {spandrel_model.EXTRA}. "
            "Or build the model with its own code, and pass the module in Python"
        )
    return within_limits(
        lambda: spandrel_model.from_state(architecture, state, stated, options), count(state)
    )


def sample_image(channels: int, height: int = _SIDE, width: int = _SIDE) -> Tensor:
    """Smooth waves, which every restorer should leave much as they are."""
    rows, columns = torch.arange(height)[:, None], torch.arange(width)
    phases = torch.arange(channels)[:, None, None] % 3
    return 0.5 + 0.3 * (torch.sin(rows / 5 + phases) * torch.cos(columns / 7))[None]


@torch.no_grad()
def _warn_if_far(net: Restorer, file: Path) -> None:
    config = net.config
    settings = config.get("settings", config)
    assumed = [key for key in ("img_range", "mean", "rgb_range") if key in settings]
    if not (assumed or net.scale > 1) or net.in_channels != net.out_channels:
        return  # it may well be meant to change the colours, as in low light or haze
    image = sample_image(net.in_channels)
    with attnzoo.use_backend("portable"):  # not worth compiling a kernel for
        distance = (F.avg_pool2d(net(image), net.scale) - image).abs().mean().item()
    if not distance < _FAR:
        remedy = (
            f"Weights don't reveal their {' or '.join(assumed)}: give those of the training, "
            f"as in {file.name}:{'img_range=255,mean=0.5' if 'mean' in assumed else 'KEY=VALUE'}"
        )
        note(
            f"The output of {file} is far from its input, by {distance:.2f} where white is 1. "
            + (remedy if assumed else "It may be untrained, or expect other inputs")
        )
