"""Whole restorers: beside their original code, and every preset by itself."""

from functools import partial
from typing import NamedTuple

import pytest
import torch

import attnzoo
import restorers
from restorers import acceleration
from restorers.models import PRESETS
from restorers.training.step import TrainingStep

from . import originals
from .cases import DEVICE, DTYPE, ON_GPU, Case, Run, shape_of
from .targets import OURS, SHIPPED, TENFOLD
from .test_operators import LARGE, USUAL

CHANNELS_LAST, CHANNELS_FIRST = torch.channels_last, torch.contiguous_format


class Work(NamedTuple):
    preset: str
    size: tuple[int, int]
    batch: int = 1
    attention: str | None = None
    options: dict | None = None

    def build(self):
        options = {"attention": self.attention} if self.attention else {}
        return restorers.build(self.preset, **(self.options or {}) | options)

    def images(self, scale=1, channels=3):
        height, width = (side * scale for side in self.size)
        return torch.randint(256, (self.batch, channels, height, width), device=DEVICE).byte()


def _infer(net, image, mode):
    return Run(partial(torch.no_grad()(net.eval().__call__), image), mode)


def _train(net, work, scale, accelerate=True, memory_format=CHANNELS_FIRST):
    step = TrainingStep(net, accelerate=accelerate)
    batch = [work.images(factor).to(memory_format=memory_format) for factor in (1, scale)]
    return Run(lambda: step(*batch, lr=2e-4), lambda: step.mode)


def ours(net, work, pass_):
    net = net.to(DEVICE)
    if pass_ == "step":
        return _train(net, work, net.scale)
    # On a CPU the module is timed as `build` returns it.
    net = restorers.optimize(net) if ON_GPU else net
    return _infer(net, work.images() / 255, lambda: acceleration.mode(net))


def shipped(net, work, pass_):
    original = originals.shipped(work.preset)
    if pass_ == "step":
        return _train(original, work, net.scale, accelerate=False)
    return _infer(original, work.images() / 255, lambda: "eager")


def tuned(net, work, pass_, memory_format=CHANNELS_LAST):
    original = originals.tuned(work.preset, work.size, memory_format, training=pass_ == "step")
    if pass_ == "step":
        return _train(original, work, net.scale, memory_format=memory_format)
    return _infer(original, (work.images() / 255).to(DTYPE, memory_format=memory_format), None)


def swapped(net, work, pass_, optimize=False):
    """The original code, with only its attention replaced."""
    host = originals.shipped(work.preset)
    attnzoo.swap(host, "window")
    host = restorers.optimize(host) if optimize else host
    return _infer(host, work.images() / 255, lambda: acceleration.mode(host))


ALONE = {OURS: ours}
SWAPPED = {OURS: swapped, SHIPPED: shipped}
SWAPPED_OPTIMIZED = SWAPPED | {OURS: partial(swapped, optimize=True)}
ORIGINAL = ALONE | {SHIPPED: shipped} | ({"original tuned": tuned} if ON_GPU else {})
BOTH_FORMATS = ORIGINAL | {"original tuned NCHW": partial(tuned, memory_format=CHANNELS_FIRST)}
GPU_MODELS = [
    ("swinir", "forward", Work("swinir", USUAL), ORIGINAL),
    ("swinir", "step", Work("swinir", (64, 64), 4), ORIGINAL),
    ("swinir swapped", "forward", Work("swinir", USUAL), SWAPPED),
    ("swinir swapped optimized", "forward", Work("swinir", USUAL), SWAPPED_OPTIMIZED),
    ("swinir sliding", "forward", Work("swinir", USUAL, 1, "sliding"), ALONE),
    ("swinir sliding", "step", Work("swinir", (64, 64), 4, "sliding"), ALONE),
    ("swinir tea", "forward", Work("swinir", USUAL, 1, "tea"), ALONE),
    ("swinir tea", "step", Work("swinir", (64, 64), 4, "tea"), ALONE),
    ("restormer", "forward", Work("restormer", (512, 512)), BOTH_FORMATS),
    (f"swinir{TENFOLD}", "forward", Work("swinir", LARGE), ALONE),
    (f"swinir tea{TENFOLD}", "forward", Work("swinir", LARGE, 1, "tea"), ALONE),
]
CPU_MODELS = [
    ("swinir-light", "forward", Work("swinir-light", USUAL), ORIGINAL),
    ("swinir-light", "step", Work("swinir-light", USUAL, 4), ORIGINAL),
    ("swinir-light 192", "forward", Work("swinir-light", (192, 192)), ORIGINAL),
    ("swinir-light tea 192", "forward", Work("swinir-light", (192, 192), 1, "tea"), ORIGINAL),
    ("swinir 192", "forward", Work("swinir", (192, 192)), ORIGINAL),
    ("swinir swapped", "forward", Work("swinir", (192, 192)), SWAPPED),
    ("restormer", "forward", Work("restormer", (128, 128)), ORIGINAL),
    ("restormer 256", "forward", Work("restormer", (256, 256)), ORIGINAL),
    (f"swinir-light{TENFOLD}", "forward", Work("swinir-light", LARGE), ALONE),
]
TIED_AND_PLAIN = [
    (name, pass_, Work(preset, size, batch, options=PRESETS["equivariant"].options), ALONE)
    for name, preset in (("equivariant", "equivariant"), ("equivariant untied", "swinir-light"))
    for pass_, size, batch in (("forward", USUAL, 1), ("step", (64, 64), 4))
]
EVERY_PRESET = [
    (name, pass_, Work(name, USUAL if ON_GPU else (48, 48)), ALONE)
    for name in PRESETS
    for pass_ in ("forward", "step")
]


def _cases(section, rows):
    return [
        Case(section, name, pass_, who, shape_of(work.batch, 3, *work.size)).param(work, prepare)
        for name, pass_, work, contenders in rows
        for who, prepare in contenders.items()
    ]


@pytest.mark.parametrize(
    ("case", "work", "prepare"),
    _cases("models", (GPU_MODELS if ON_GPU else CPU_MODELS) + TIED_AND_PLAIN)
    + _cases("presets", EVERY_PRESET),
)
def test_restorer(measure, case, work, prepare):
    net = work.build()
    macs = work.batch * net.macs(*work.size) if case.contender == OURS else None
    measure(lambda: prepare(net, work, case.pass_), macs)
