"""Other authors' models, as their packages ship them, at tiny sizes."""

from importlib import import_module
from typing import NamedTuple

import pytest
import torch

pytest.importorskip("spandrel_extra_arches")
timm = pytest.importorskip("timm")


class Host(NamedTuple):
    options: dict
    size: tuple[int, int] = (13, 18)  # where the model pads, one that fits no window
    package: str = "spandrel"
    never_swapped: int = 0


EXTRA = "spandrel_extra_arches"
SWIN = {"img_size": 16, "embed_dim": 12, "depths": [2], "num_heads": [2], "window_size": 4}
UFORMER = {"img_size": 32, "embed_dim": 6, "win_size": 4, "mlp_ratio": 1, "modulator": True}
# Any narrower, and the network that makes the bias gives a constant.
RECTANGLES = {"img_size": 8, "embed_dim": 96, "num_heads": [2], "split_size": [2, 4]}
HOSTS = {
    "SwinIR": Host(SWIN),
    "HAT": Host(SWIN | {"squeeze_factor": 4, "upscale": 2, "num_feat": 4}),
    "DRCT": Host(SWIN | {"gc": 4, "upscale": 2, "upsampler": "pixelshuffle"}, (12, 20)),
    "Swin2SR": Host(SWIN | {"upscale": 1}),
    "SRFormer": Host(SWIN, package=EXTRA),
    "Restormer": Host(
        {"dim": 8, "num_blocks": [2, 1, 1, 1], "num_refinement_blocks": 1}, (16, 24), EXTRA
    ),
    "Uformer": Host(UFORMER | {"depths": [2, *[1] * 7, 2], "num_heads": [1] * 8 + [2]}, (64, 64)),
    "SCUNet": Host({"dim": 64, "config": [2, 0, 0, 0, 0, 0, 0]}, (40, 50)),
    "timm": Host(
        {"img_size": (20, 28), "patch_size": 2, "window_size": 4}
        | {"embed_dim": 8, "depths": (2, 2), "num_heads": (1, 2)},
        (20, 28),
    ),
    "DAT": Host(RECTANGLES | {"depth": [3], "expansion_factor": 1}, never_swapped=1),
    "RGT": Host(RECTANGLES | {"depth": [3], "mlp_ratio": 1}, (17, 18), never_swapped=1),
    "CRAFT": Host(
        {"embed_dim": 96, "depths": [1], "num_heads": [2], "mlp_ratio": 1, "upscale": 2}
        | {"window_size": 4, "split_size_0": 2, "split_size_1": 4},
        (7, 10),
    ),
    "OmniSR": Host({"num_feat": 16, "window_size": 4, "up_scale": 2}),
    "GRL": Host(
        {"img_size": (16, 24), "embed_dim": 20, "depths": [4], "window_size": 4, "mlp_ratio": 1}
        | {"num_heads_window": [2], "num_heads_stripe": [2], "local_connection": True}
        | {"stripe_size": [4, 8], "stripe_shift": True, "anchor_window_down_factor": 2}
    ),
    "ATD": Host(SWIN | {"category_size": 24, "num_tokens": 5}),
}


def host(name, **options):
    """In float64, with every weight moved far enough for the attention to matter."""
    options = HOSTS[name].options | options
    if name == "timm":
        net = timm.models.SwinTransformer(**options)
    else:
        net = getattr(import_module(f"{HOSTS[name].package}.architectures.{name}"), name)(**options)
    with torch.no_grad():
        for parameter in net.double().parameters():
            parameter += torch.randn_like(parameter) * min(parameter[0].numel() ** -0.5, 0.3)
    return net.eval()


def image(name, size=None, batch=2):
    return torch.rand(batch, 3, *size or HOSTS[name].size, dtype=torch.float64)
