"""Window and sliding attention on q, k and v, beside their peers and the hardware's floor."""

import math
from functools import partial
from typing import NamedTuple

import pytest
import torch

from attnzoo.ops import sliding_attention, window_attention
from attnzoo.ops.box import Box

from . import operator_peers as peers
from .cases import DEVICE, DTYPE, ON_GPU, Case, Run, leaf, one_pass, shape_of
from .targets import FLOOR, MATRIX_PRODUCT, OURS, TENFOLD

USUAL, LARGE = ((192, 192), (576, 640)) if ON_GPU else ((64, 64), (160, 256))


class Work(NamedTuple):
    box: Box = Box.around(15)
    biased: bool = False
    batch: int = 1
    size: tuple[int, int] = USUAL
    heads: int = 6
    head_dim: int = 32

    @property
    def shape(self):
        return self.batch, *self.size, self.heads, self.head_dim

    @property
    def macs(self):
        return 2 * math.prod(self.shape) * self.box.keys_per_query(*self.size)

    def bias_table(self):
        side = 2 * self.box.rows.window - 1
        return leaf(self.heads, side, side, dtype=torch.float32) if self.biased else None


def ours(work, pass_):
    qkv, bias, box = [leaf(*work.shape) for _ in range(3)], work.bias_table(), work.box
    if box.sliding:
        forward = partial(sliding_attention, *qkv, box.rows.window, box.rows.dilation, bias)
    else:
        forward = partial(window_attention, *qkv, box.rows.window, box.rows.shift, bias)
    return one_pass(pass_, forward, qkv + [bias] * work.biased)


def copy_floor(work, pass_):
    """A copy that moves as many bytes as the pass must: 4 tensors forward, and 8 more backward."""
    source = leaf(2 if pass_ == "forward" else 6, *work.shape).detach()
    return Run(partial(torch.empty_like(source).copy_, source))


ALONE = {OURS: ours, FLOOR: copy_floor}
QUICK = ALONE | {"SDPA": peers.sdpa}
ALL = QUICK | {
    "NATTEN": peers.natten,
    "xformers": peers.xformers,
    "Flex 8x8": partial(peers.flex, tile=(8, 8)),
}
if ON_GPU:
    ALL["Flex 8x16"] = partial(peers.flex, tile=(8, 16))
# On a CPU, NATTEN takes seconds for a call and Flex for a compilation, so they run one work.
USUALLY = ALL if ON_GPU else QUICK
WINDOW_8 = Work(Box.fixed(8, 4), biased=True)

WORKS = {
    "sliding15": (Work(), ALL),
    "sliding15 batch": (Work(batch=16, size=(64, 64)), ALL if ON_GPU else {}),
    "sliding15 192": (Work(size=(192, 192)), {} if ON_GPU else QUICK),
    "sliding15 dilation4": (Work(Box.around(15, dilation=4)), USUALLY),
    "sliding15 bias": (Work(biased=True), USUALLY),
    "window8": (WINDOW_8, USUALLY),
    "window16": (Work(Box.fixed(16, 8), biased=True), USUALLY),
    "sliding15 head10": (Work(head_dim=10), USUALLY),
    "sliding15 head16": (Work(head_dim=16), ALONE),
    "sliding15 head30": (Work(head_dim=30), USUALLY),
    "sliding15 head45": (Work(head_dim=45), USUALLY),
    "sliding15 head48": (Work(head_dim=48), ALONE),
    f"sliding15{TENFOLD}": (Work(size=LARGE), ALL if ON_GPU else ALONE),
    f"sliding15 bias{TENFOLD}": (Work(size=LARGE, biased=True), ALONE),
    f"window8{TENFOLD}": (WINDOW_8._replace(size=LARGE), QUICK),
}


@pytest.mark.parametrize(
    ("case", "work", "prepare"),
    [
        Case("operators", name, pass_, contender, shape_of(*work.shape)).param(work, prepare)
        for name, (work, contenders) in WORKS.items()
        for pass_ in ("forward", "backward")
        for contender, prepare in contenders.items()
    ],
)
def test_operator(measure, case, work, prepare):
    measure(lambda: prepare(work, case.pass_), work.macs)


SIDE = 8192 if ON_GPU else 2048


@pytest.mark.parametrize(
    "case", [Case("operators", MATRIX_PRODUCT, "forward", FLOOR, shape_of(SIDE, SIDE)).param()]
)
def test_arithmetic_rate(measure, case):
    a, b = torch.randn(2, SIDE, SIDE, device=DEVICE, dtype=DTYPE)
    if not ON_GPU and torch.backends.mkldnn.is_available():
        a, b = a.to_mkldnn(), b.to_mkldnn()  # torch's default, MKL, is slow on AMD's cores
    measure(lambda: Run(partial(torch.nn.functional.linear, a, b)), SIDE**3)
