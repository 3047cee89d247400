"""Weights of the models' original code: the model that they imply, and our names for them."""

import math
import re
from collections.abc import Mapping
from itertools import count
from typing import Any

from torch import Tensor

_SWINIR_NAMES = [
    (r"^layers\.(\d+)\.residual_group\.blocks\.", r"groups.\1.layers."),
    (r"^layers\.", "groups."),
    (r"\.mlp\.", ".feed_forward."),
    (r"relative_position_bias_table$", "bias"),
    (r"^conv_first\.", "first."),
    (r"^patch_embed\.norm\.", "first_norm."),
    (r"^norm\.", "last_norm."),
    (r"^conv_after_body\.", "last."),
    (r"^conv_before_upsample\.0\.", "upsampler.first."),
    (r"^conv_hr\.", "upsampler.refine."),
    (r"^conv_last\.", "upsampler.last."),
    *((rf"^conv_up{i + 1}\.", f"upsampler.stages.{i}.") for i in range(3)),
    *(
        (rf"^(last|groups\.\d+\.conv)\.{2 * i}\.", rf"\1.{part}.")
        for i, part in enumerate(("first", "middle", "last"))
    ),
]
_RESTORMER_NAMES = [
    (r"^patch_embed\.proj", "first"),
    (r"^output", "last"),
    (r"^skip_conv", "skip"),
    (r"^latent", "encoders.3"),
    *((f"^encoder_level{i + 1}", f"encoders.{i}") for i in range(3)),
    *((f"^decoder_level{3 - i}", f"decoders.{i}") for i in range(3)),
    *((f"^reduce_chan_level{3 - i}", f"merges.{i}") for i in range(2)),
    *((rf"^down{i + 1}_\d\.body\.0", f"downs.{i}") for i in range(3)),
    *((rf"^up{4 - i}_\d\.body\.0", f"ups.{i}") for i in range(3)),
    (r"\.body\.", "."),
    (r"(qkv_)?dwconv", "depthwise"),
    (r"attn\.project_out", "attn.proj"),
    (r"project_in", "fc1"),
    (r"project_out", "fc2"),
    (r"\.ffn\.", ".feed_forward."),
]


def convert(state: Mapping[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The arguments of `build` for an original SwinIR or Restormer, and its weights for that."""
    try:
        if "layers.0.residual_group.blocks.0.attn.relative_position_bias_table" in state:
            return _swinir_config(state), from_swinir(state)
        if "encoder_level1.0.attn.temperature" in state:
            return _restormer_config(state), from_restormer(state)
    except KeyError as missing:
        raise ValueError(f"it resembles SwinIR or Restormer, but lacks {missing}") from None
    except (IndexError, RuntimeError, ZeroDivisionError) as error:
        raise ValueError("it has the names of SwinIR or Restormer, but other shapes") from error
    raise ValueError(
        "it was not written by restorers.save, and its weights are not those of SwinIR or "
        "Restormer. Build the model with its own code, and see attnzoo.swap"
    )


def _swinir_config(state: Mapping[str, Tensor]) -> dict[str, Any]:
    dim, channels = state["conv_first.weight"].shape[:2]
    groups = [f"layers.{i}.residual_group.blocks" for i in range(_length(state, "layers"))]
    depths = [_length(state, group) for group in groups]
    tables = [
        state[f"{group}.{i}.attn.relative_position_bias_table"].shape
        for group, depth in zip(groups, depths, strict=True)
        for i in range(depth)
    ]
    blocks = [
        {"name": "window", "window_size": (math.isqrt(table[0]) + 1) // 2, "num_heads": table[1]}
        for table in tables
    ]
    return {
        "preset": "swinir" if "conv_last.weight" in state else "swinir-light",
        "attention": blocks,
        "dim": dim,
        "depths": depths,
        "num_heads": blocks[0]["num_heads"],
        "mlp_ratio": _mlp_ratio([state[f"{groups[0]}.0.mlp.fc2.weight"]]),
        "in_channels": channels,
        "bottleneck": "conv_after_body.0.weight" in state,
        # Not in the weights. Of the published models, only the JPEG ones have this window.
        "img_range": 255.0 if blocks[0]["window_size"] == 7 else 1.0,
        **_swinir_upsampler(state, channels),
    }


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


def from_swinir(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state of an original SwinIR, for our `SwinIR.load_state_dict`."""
    classical = "conv_last.weight" in state
    converted = {}
    for name, value in state.items():
        if name.endswith(("attn_mask", "relative_position_index")):
            continue
        if name.endswith("bias_table"):
            side = math.isqrt(len(value))
            value = value.T.unflatten(1, (side, side))
        if stage := re.match(r"upsample\.(\d+)\.(\w+)", name):
            # The original counts its pixel shuffles as layers.
            conv = f"stages.{int(stage[1]) // 2}" if classical else "last"
            name = f"upsampler.{conv}.{stage[2]}"
        converted[_renamed(name, _SWINIR_NAMES)] = value
    return converted


def from_restormer(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state of an original Restormer, for our `Restormer.load_state_dict`."""
    # Its 1×1 convolutions are linear layers here, and its temperatures a vector.
    return {
        _renamed(name, _RESTORMER_NAMES): (
            value.squeeze((-2, -1)) if value.shape[-2:] == (1, 1) else value
        )
        for name, value in state.items()
    }


def _renamed(name: str, rules: list[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name
