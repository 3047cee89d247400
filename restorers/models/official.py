"""Weights of the models' original code, under our names."""

import math
import re
from collections.abc import Mapping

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
    (r"^conv_last\.", "upsampler.last."),
]
_RESTORMER_NAMES = [
    (r"^patch_embed\.proj", "first"),
    (r"^output", "last"),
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


def from_swinir(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state of an original super-resolution SwinIR, for our `SwinIR.load_state_dict`."""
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
