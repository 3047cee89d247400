"""The restorers, by name."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from attnzoo.suggest import unknown

from .base import Restorer
from .equivariant import Equivariant
from .restormer import Restormer
from .swinir import SwinIR


class Preset(NamedTuple):
    summary: str
    backbone: Callable[..., Restorer]
    options: dict[str, Any]


_CLASSICAL = {"dim": 180, "depths": (6,) * 6, "upsampler": "classical"}
_LIGHT = {"dim": 60, "depths": (6,) * 4, "upsampler": "direct"}
_U_SHAPED = {"dim": 48, "refinement_depth": 4, "num_heads": (1, 2, 4, 8), "mlp_ratio": 2.66}
_WINDOW_16 = {"name": "window", "window_size": 16}

PRESETS = {
    "swinir": Preset(
        "SwinIR for classical super-resolution",
        SwinIR,
        _CLASSICAL | {"attention": "window", "num_heads": 6, "mlp_ratio": 2},
    ),
    "swinir-light": Preset(
        "Lightweight SwinIR",
        SwinIR,
        _LIGHT | {"attention": "window", "num_heads": 6, "mlp_ratio": 2},
    ),
    "swinir-large": Preset(
        "SwinIR with window 16, at TEAFormer's size",
        SwinIR,
        _CLASSICAL | {"attention": _WINDOW_16, "num_heads": 6, "mlp_ratio": 6},
    ),
    "teaformer": Preset(
        "TEAFormer for classical super-resolution",
        SwinIR,
        _CLASSICAL | {"attention": "tea", "num_heads": 4, "mlp_ratio": 4, "feed_forward": "gated"},
    ),
    "teaformer-light": Preset(
        "Lightweight TEAFormer",
        SwinIR,
        _LIGHT | {"attention": "tea", "num_heads": 4, "mlp_ratio": 1},
    ),
    "restormer": Preset(
        "Restormer, whose output has the input's size",
        Restormer,
        _U_SHAPED | {"attention": "channel", "depths": (4, 6, 6, 8)},
    ),
    "teaformer-unet": Preset(
        "TEAFormer in Restormer's shape",
        Restormer,
        _U_SHAPED | {"attention": "tea", "depths": (2, 3, 3, 4)},
    ),
    "equivariant": Preset(
        "Commutes exactly with the eight rotations and flips",
        Equivariant,
        _LIGHT
        | {"attention": "sliding", "dim": 64, "num_heads": 4, "mlp_ratio": 2, "image_skip": True},
    ),
}


def backbone_defaults(preset: str) -> dict[str, Any]:
    """The value of each option that a config may lack, having been written before it existed."""
    parameters = inspect.signature(PRESETS[preset].backbone).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def build(preset: str, **options: Any) -> Restorer:
    """A new restorer, with random weights.

    Args:
        preset: A name from `PRESETS`.
        **options: Override the preset's arguments, `attention` and `scale` among them.
    """
    if preset.lower() not in PRESETS:
        raise unknown("preset", preset, PRESETS)
    _, backbone, defaults = PRESETS[preset.lower()]
    signature = inspect.signature(backbone)
    for option in options.keys() - signature.parameters.keys():
        raise unknown(f"{preset} option", option, signature.parameters)
    arguments = signature.bind(**defaults | options)
    arguments.apply_defaults()
    net = backbone(**arguments.kwargs)
    net.built_with = {"preset": preset.lower(), **arguments.kwargs}
    return net
