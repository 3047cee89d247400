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
        for pattern, replacement in _SWINIR_NAMES:
            name = re.sub(pattern, replacement, name)
        converted[name] = value
    return converted
