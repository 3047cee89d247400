"""The models' original code, as spandrel ships it and tuned."""

import pytest
import torch

from .cases import DEVICE, DTYPE

SWINIR_SIZES = {
    "swinir": {"embed_dim": 180, "depths": [6] * 6, "upsampler": "pixelshuffle"},
    "swinir-light": {"embed_dim": 60, "depths": [6] * 4, "upsampler": "pixelshuffledirect"},
}
REPEATED_BLOCKS = ("SwinTransformerBlock", "TransformerBlock")


def shipped(preset, masks_for=(64, 64)):
    """Without stochastic depth, which ours lacks. At another size, SwinIR remakes its masks."""
    if preset == "restormer":
        module = pytest.importorskip("spandrel_extra_arches.architectures.Restormer")
        return module.Restormer().to(DEVICE)
    sizes = SWINIR_SIZES[preset]
    return (
        pytest.importorskip("spandrel.architectures.SwinIR")
        .SwinIR(
            img_size=masks_for,
            upscale=4,
            window_size=8,
            mlp_ratio=2,
            num_heads=[6] * len(sizes["depths"]),
            drop_path_rate=0,
            **sizes,
        )
        .to(DEVICE)
    )


def tuned(preset, size, memory_format, training):
    """Compiled a block at a time. Training keeps float32 weights, for autocast."""
    torch.backends.cudnn.benchmark = True
    net = shipped(preset, size).to(memory_format=memory_format)
    for module in net.modules():
        if type(module).__name__ in REPEATED_BLOCKS:
            module.compile(dynamic=False)
    return net if training else net.to(DTYPE)
