"""Every block with its projections, at SwinIR's width."""

from functools import partial

import pytest
import torch

import attnzoo
from restorers.acceleration import mixed_precision

from .cases import DEVICE, ON_GPU, Case, leaf, one_pass, shape_of
from .operator_peers import require
from .sdpa_forms import DIM, build, on_sdpa
from .targets import EXAMPLE, ON_SDPA, OURS, TENFOLD
from .test_operators import LARGE, USUAL


def _run(pass_, forward, module, size):
    x = leaf(1, *size, DIM)

    def mixed():
        with mixed_precision(DEVICE):
            return forward(x)

    return one_pass(pass_, mixed, [x, *module.to(DEVICE).parameters()])


def ours(block, size, pass_):
    return _run(pass_, block, block, size)


def on_xformers(block, size, pass_):
    require("xformers")
    return _run(pass_, attnzoo.use_backend("xformers")(block), block, size)


def sdpa(block, size, pass_):
    return _run(pass_, on_sdpa()(block), block, size)


def timm(block, size, pass_, compiled=False):
    """The attention of timm's Swin block: roll, partition, projections, SDPA, and back."""
    swin = pytest.importorskip("timm.models.swin_transformer").SwinTransformerBlock(
        DIM, size, block.num_heads, window_size=block.window_size, shift_size=block.shift
    )
    swin.attn.fused_attn = True
    forward = torch.compile(swin._attn, dynamic=False) if compiled else swin._attn
    return _run(pass_, forward, swin.to(DEVICE).attn, size)


PEERS = {
    "window": {"timm": timm} | ({"timm compiled": partial(timm, compiled=True)} if ON_GPU else {}),
    "global": {"xformers": on_xformers},
    "downsampled": {"xformers": on_xformers},
} | {name: {"SDPA": sdpa} for name in ON_SDPA}


def _cases():
    for name in (*attnzoo.names(), EXAMPLE):
        works = [(name, USUAL, {OURS: ours} | PEERS.get(name, {}))]
        # `global` would take minutes on a CPU, and `group` most of a GPU's memory.
        if name != ("group" if ON_GPU else "global"):
            works.append((name + TENFOLD, LARGE, {OURS: ours}))
        for work, size, contenders in works:
            for pass_ in ("forward", "backward"):
                for contender, prepare in contenders.items():
                    case = Case("blocks", work, pass_, contender, shape_of(1, *size, DIM))
                    yield case.param(name, size, prepare)


@pytest.mark.parametrize(("case", "name", "size", "prepare"), list(_cases()))
def test_block(measure, case, name, size, prepare):
    block = build(name)
    measure(lambda: prepare(block, size, case.pass_), block.macs(*size))
