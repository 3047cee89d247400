"""The original SwinIR and Restormer as our presets: their sizes, and their names for the weights.

spandrel is not asked: it refuses a SwinIR without its masks, and has Restormer only in a package
that forbids commercial use.
"""

import math
import re
from collections.abc import Mapping
from itertools import count
from typing import Any

from torch import Tensor

from restorers.models.weight_files import State

Names = list[tuple[str, str]]
"""Parts of their names and of ours, replaced in order. A name begins with ^."""

_SWINIR: Names = [
    ("^layers.", "^groups."),
    (".residual_group.blocks.", ".layers."),
    (".mlp.", ".feed_forward."),
    (".attn.relative_position_bias_table", ".attn.bias"),
    ("^conv_first.", "^first."),
    ("^patch_embed.norm.", "^first_norm."),
    ("^norm.", "^last_norm."),
    ("^conv_after_body.", "^last."),
    ("^conv_before_upsample.0.", "^upsampler.first."),
    ("^conv_hr.", "^upsampler.refine."),
    *(
        (f"{conv}.{2 * i}.", f"{conv}.{part}.")
        for conv in ("^last", ".conv")
        for i, part in enumerate(("first", "middle", "last"))
    ),
]
_LAST = ("^conv_last.", "^upsampler.last.")
_UPSAMPLERS: dict[str, Names] = {
    # The original counts its pixel shuffles as layers.
    "pixelshuffle": [
        _LAST,
        *((f"^upsample.{2 * i}.", f"^upsampler.stages.{i}.") for i in range(6)),
    ],
    "pixelshuffledirect": [("^upsample.0.", "^upsampler.last.")],
    "nearest+conv": [_LAST, *((f"^conv_up{i + 1}.", f"^upsampler.stages.{i}.") for i in range(3))],
    "": [_LAST],
}
_RESTORMER: Names = [
    ("^patch_embed.proj.", "^first."),
    ("^output.", "^last."),
    ("^skip_conv.", "^skip."),
    ("^latent.", "^encoders.3."),
    *((f"^encoder_level{i + 1}.", f"^encoders.{i}.") for i in range(3)),
    *((f"^decoder_level{3 - i}.", f"^decoders.{i}.") for i in range(3)),
    *((f"^reduce_chan_level{3 - i}.", f"^merges.{i}.") for i in range(2)),
    *((f"^down{i + 1}_{i + 2}.body.0.", f"^downs.{i}.") for i in range(3)),
    *((f"^up{4 - i}_{3 - i}.body.0.", f"^ups.{i}.") for i in range(3)),
    *((f".norm{i}.body.", f".norm{i}.") for i in (1, 2)),
    (".attn.qkv_dwconv.", ".attn.depthwise."),
    (".attn.project_out.", ".attn.proj."),
    (".ffn.dwconv.", ".feed_forward.depthwise."),
    (".ffn.project_in.", ".feed_forward.fc1."),
    (".ffn.project_out.", ".feed_forward.fc2."),
]
_SWINIR_PARTS = re.compile(
    r"(layers\.\d+\.(conv|residual_group\.blocks\.\d+\.(norm[12]|mlp\.fc[12]|attn\.(qkv|proj)))"
    r"|conv_after_body|conv_before_upsample|upsample)(\.\d+)?\.(weight|bias)"
    r"|(conv_(first|last|hr|up\d)|(patch_embed\.)?norm)\.(weight|bias)"
    r"|.*\.(attn_mask|relative_position_index|relative_position_bias_table)"
)


def convert(state: Mapping[str, Tensor]) -> tuple[dict[str, Any], State] | None:
    """The arguments of `build`, and the weights for that. None if no preset is this model."""
    try:
        if _is_swinir(state):
            return _swinir_config(state), from_swinir(state)
        if _is_restormer(state):
            return _restormer_config(state), from_restormer(state)
    except KeyError as missing:
        raise ValueError(f"it resembles SwinIR or Restormer, but lacks {missing}") from None
    except (IndexError, RuntimeError, ZeroDivisionError) as error:
        raise ValueError("it has the names of SwinIR or Restormer, but other shapes") from error
    return None


def _is_swinir(state: Mapping[str, Tensor]) -> bool:
    """A relative, such as HAT, has more parts."""
    table = "layers.0.residual_group.blocks.0.attn.relative_position_bias_table"
    return table in state and all(map(_SWINIR_PARTS.fullmatch, state)) and not unshuffles(state)


def unshuffles(state: Mapping[str, Tensor]) -> bool:
    """Whether a SwinIR's first convolution takes several pixels as one."""
    first, last = state.get("conv_first.weight"), state.get("conv_last.weight")
    return first is not None and last is not None and first.shape[1] > last.shape[0]


def _is_restormer(state: Mapping[str, Tensor]) -> bool:
    parts = ("attn.temperature", "attn.qkv_dwconv.weight", "ffn.dwconv.weight")
    return all(f"encoder_level1.0.{part}" in state for part in parts) and "output.bias" not in state


def _swinir_config(state: Mapping[str, Tensor]) -> dict[str, Any]:
    dim, channels = state["conv_first.weight"].shape[:2]
    groups = [f"layers.{i}.residual_group.blocks" for i in range(_length(state, "layers"))]
    depths = [_length(state, group) for group in groups]
    tables = [
        state[f"{group}.{i}.attn.relative_position_bias_table"].shape
        for group, depth in zip(groups, depths, strict=True)
        for i in range(depth)
    ]
    blocks: list[dict[str, Any]] = [
        {"name": "window", "window_size": (math.isqrt(table[0]) + 1) // 2, "num_heads": table[1]}
        for table in tables
    ]
    upsampler = _swinir_upsampler(state, channels)
    return {
        "preset": "swinir" if "conv_last.weight" in state else "swinir-light",
        "attention": blocks,
        "dim": dim,
        "depths": depths,
        "num_heads": blocks[0]["num_heads"],
        "mlp_ratio": _mlp_ratio([state[f"{groups[0]}.0.mlp.fc2.weight"]]),
        "in_channels": channels,
        "bottleneck": "conv_after_body.0.weight" in state,
        "img_range": published_range(blocks[0]["window_size"], upsampler["scale"]),
        **upsampler,
    }


def published_range(window_size: int, scale: int) -> float:
    """`img_range` is not in the weights. Only the JPEG models of SwinIR and Swin2SR have 255."""
    return 255.0 if (window_size, scale) == (7, 1) else 1.0


def _swinir_upsampler(state: Mapping[str, Tensor], channels: int) -> dict[str, Any]:
    if "conv_hr.weight" in state:
        doublings = sum(f"conv_up{i}.weight" in state for i in (1, 2, 3))
        return {"upsampler": "nearest", "scale": 2**doublings}
    shuffled = [x for name, x in state.items() if re.fullmatch(r"upsample\.\d+\.weight", name)]
    if "conv_before_upsample.0.weight" in state:
        factors = (math.isqrt(x.shape[0] // x.shape[1]) for x in shuffled)
        return {"upsampler": "classical", "scale": math.prod(factors)}
    if shuffled:
        return {"upsampler": "direct", "scale": math.isqrt(shuffled[0].shape[0] // channels)}
    return {"upsampler": "direct", "scale": 1, "image_skip": True}  # denoising and JPEG


def _restormer_config(state: Mapping[str, Tensor]) -> dict[str, Any]:
    dim, channels = state["patch_embed.proj.weight"].shape[:2]
    levels = ("encoder_level1", "encoder_level2", "encoder_level3", "latent")
    return {
        "preset": "restormer",
        "attention": "channel",
        "dim": dim,
        "depths": [_length(state, level) for level in levels],
        "refinement_depth": _length(state, "refinement"),
        "num_heads": [state[f"{level}.0.attn.temperature"].shape[0] for level in levels],
        "mlp_ratio": _mlp_ratio([state[f"{level}.0.ffn.project_out.weight"] for level in levels]),
        "in_channels": channels,
        "norm_bias": "latent.0.norm1.body.bias" in state,
        "dual_pixel": "skip_conv.weight" in state,
    }


def _length(state: Mapping[str, Tensor], prefix: str) -> int:
    """How many numbered modules lie under `prefix`."""
    return next(i for i in count() if not any(name.startswith(f"{prefix}.{i}.") for name in state))


def _mlp_ratio(last_weights: list[Tensor]) -> float:
    """The shortest decimal that gives each (dim, hidden) weight its width, once rounded down."""
    sizes = [(weight.shape[0], weight.shape[1]) for weight in last_weights]
    least = max(hidden / dim for dim, hidden in sizes)
    limit = min((hidden + 1) / dim for dim, hidden in sizes)
    ratios = (round((least + limit) / 2, digits) for digits in range(8))
    return next((r for r in ratios if all(int(dim * r) == hidden for dim, hidden in sizes)), least)


def from_swinir(state: Mapping[str, Tensor]) -> State:
    """The state of an original SwinIR, for our `SwinIR.load_state_dict`."""
    if "conv_last.weight" not in state:
        upsampler = "pixelshuffledirect"
    else:
        upsampler = "nearest+conv" if "conv_hr.weight" in state else "pixelshuffle"
    weights = {
        name: x.T.unflatten(1, (math.isqrt(len(x)), -1)) if name.endswith("bias_table") else x
        for name, x in state.items()
        if not name.endswith(("attn_mask", "relative_position_index"))
    }
    return _renamed(weights, _SWINIR + _UPSAMPLERS[upsampler])


def to_swinir(state: Mapping[str, Tensor], upsampler: str) -> State:
    """The weights of an original SwinIR with this `upsampler`, without its indices and masks."""
    weights = {name: x.flatten(1).T if x.ndim == 3 else x for name, x in state.items()}
    return _renamed(weights, _inverse(_SWINIR + _UPSAMPLERS[upsampler]))


def from_restormer(state: Mapping[str, Tensor]) -> State:
    """The state of an original Restormer, for our `Restormer.load_state_dict`."""
    # Its 1×1 convolutions are linear layers here, and its temperatures a vector.
    weights = {
        name: x.squeeze((-2, -1)) if x.shape[-2:] == (1, 1) else x for name, x in state.items()
    }
    return _renamed(weights, _RESTORMER)


def to_restormer(state: Mapping[str, Tensor]) -> State:
    weights = {
        name: x[..., None, None] if x.ndim == 2 or name.endswith("temperature") else x
        for name, x in state.items()
    }
    return _renamed(weights, _inverse(_RESTORMER))


def _inverse(names: Names) -> Names:
    return [(ours, theirs) for theirs, ours in reversed(names)]


def _renamed(state: Mapping[str, Tensor], names: Names) -> State:
    renamed = {}
    for name, value in state.items():
        name = f"^{name}"
        for old, new in names:
            name = name.replace(old, new)
        renamed[name[1:]] = value
    return renamed
