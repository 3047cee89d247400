"""The restorers, by name."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from attnzoo.suggest import unknown
from restorers.configs.fields import listed

from .base import Restorer
from .equivariant import Equivariant
from .limits import MAX_LAYERS, TooLarge, within_limits
from .restormer import Restormer
from .spandrel_model import SPANDREL, rebuild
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
    if preset == SPANDREL:
        return {}
    parameters = inspect.signature(PRESETS[preset].backbone).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def build(preset: str, **options: Any) -> Restorer:
    """A new restorer, with random weights.

    Args:
        preset: A name from `PRESETS`.
        **options: Override the preset's arguments, `attention` and `scale` among them.
    """
    return from_config({"preset": preset, **options})


def from_config(config: Mapping[str, Any], stored: int | None = None) -> Restorer:
    """`stored` is the number of weights in the file that `config` came from."""
    options = dict(config)
    preset = options.pop("preset")
    if preset == SPANDREL:
        return within_limits(lambda: rebuild(**options), stored)
    if preset.lower() not in PRESETS:
        raise unknown("preset", preset, PRESETS)
    _, backbone, defaults = PRESETS[preset.lower()]
    signature = inspect.signature(backbone)
    for option in options.keys() - signature.parameters.keys():
        raise unknown(f"{preset} option", option, signature.parameters)
    bound = signature.bind(**defaults | options)
    bound.apply_defaults()
    arguments = bound.kwargs
    _check_depth(arguments)
    # Tying takes memory of its own, and each call expands the weights to a SwinIR's.
    dense = SwinIR if backbone is Equivariant else backbone
    net = within_limits(lambda: backbone(**arguments), stored, lambda: dense(**arguments))
    net.built_with = {"preset": preset.lower(), **arguments}
    return net


def _check_depth(arguments: Mapping[str, Any]) -> None:
    depths = [*listed(arguments.get("depths")), arguments.get("refinement_depth")]
    layers = sum(abs(depth) for depth in depths if isinstance(depth, int))
    if max(layers, len(depths) - 1) > MAX_LAYERS:
        raise TooLarge(f"the depths add up to more than the limit of {MAX_LAYERS:,} layers")
