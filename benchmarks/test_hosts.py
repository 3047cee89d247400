"""`accelerate` on other people's models, beside their own code. A GPU runs both under autocast."""

from importlib import import_module
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import attnzoo
from restorers.acceleration import mixed_precision

from .cases import DEVICE, ON_GPU, Case, Run, shape_of
from .targets import ACCELERATED, HOSTS, OURS, SHIPPED, TRAINED_HOSTS

GROUPS = 6 if ON_GPU else 2  # of six layers: a CPU would take minutes over the published six
SIDE = 192 if ON_GPU else 96
BATCH = (4 if ON_GPU else 2, 64)  # of a training step: its images, and their side


class Host(NamedTuple):
    """The published widths."""

    options: dict
    side: int = SIDE
    package: str = "spandrel"


EXTRA = "spandrel_extra_arches"
WIDE = {"embed_dim": 180, "num_heads": [6] * GROUPS, "upscale": 4, "upsampler": "pixelshuffle"}
SWIN = WIDE | {"depths": [6] * GROUPS, "mlp_ratio": 2}
MODELS = {
    "SwinIR": Host(SWIN | {"window_size": 8}),
    "HAT": Host(SWIN | {"window_size": 16}),
    "DRCT": Host(SWIN | {"window_size": 16}),
    "SRFormer": Host(SWIN | {"window_size": 22, "img_size": 66}, -(-SIDE // 22) * 22, EXTRA),
    "Restormer": Host({}, 512 if ON_GPU else 128, EXTRA),
    "DAT": Host(WIDE | {"depth": [6] * GROUPS, "split_size": [8, 32], "expansion_factor": 4}),
    "OmniSR": Host({"num_feat": 64, "res_num": 5, "window_size": 8, "up_scale": 4}),
    "Swin2SR": Host(SWIN | {"window_size": 8}),
    "Uformer": Host({"embed_dim": 32, "modulator": True}, 512 if ON_GPU else 128),
    "SCUNet": Host({"config": [4] * 7}, 512 if ON_GPU else 128),
}


def _build(name):
    pytest.importorskip(MODELS[name].package)
    module = import_module(f"{MODELS[name].package}.architectures.{name}")
    return getattr(module, name)(**MODELS[name].options).to(DEVICE)


def _forward(net, image):
    @torch.no_grad()
    def call():
        with mixed_precision(DEVICE):
            return net(image)

    net.eval()
    return call


def _step(net, image):
    optimizer = torch.optim.AdamW(net.parameters(), 2e-4, fused=True)
    target = torch.rand_like(_forward(net, image)())

    def call():
        with mixed_precision(DEVICE):
            loss = F.l1_loss(net(image), target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    net.train()
    return call


def _cases():
    works = [(name, "forward", 1, MODELS[name].side) for name in HOSTS]
    works += [(name, "step", *BATCH) for name in TRAINED_HOSTS]
    for name, pass_, batch, side in works:
        shape = (batch, 3, side, side)
        for who in (OURS, SHIPPED):
            yield Case("models", name + ACCELERATED, pass_, who, shape_of(*shape)).param(
                name, shape
            )


@pytest.mark.parametrize(("case", "name", "shape"), list(_cases()))
def test_host(measure, case, name, shape):
    def prepare():
        net, image = _build(name), torch.rand(shape, device=DEVICE)
        if case.contender == OURS:
            assert not attnzoo.accelerate(net).skipped
        return Run((_step if case.pass_ == "step" else _forward)(net, image), lambda: "eager")

    measure(prepare)
