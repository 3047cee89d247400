"""What one benchmark is: a contender doing one pass of a piece of work."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from .targets import FLOOR, OURS

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32


class Case(NamedTuple):
    section: str
    work: str
    pass_: str  # "forward", "backward" (which includes the forward pass) or "step"
    contender: str
    shape: str

    def param(self, *more):
        """This case for `parametrize`, with the markers that select it."""
        side = "ours" if self.contender in (OURS, FLOOR) else "peers"
        marks = [getattr(pytest.mark, name) for name in (self.section, side)]
        name = "-".join(self[:4]).replace(" ", "_")
        return pytest.param(self, *more, marks=marks, id=name)


class Run(NamedTuple):
    """A call to time. With `mode`, it runs as it stands, and `mode()` says how that was."""

    call: Callable[[], object]
    mode: Callable[[], str] | None = None


def leaf(*shape, dtype=DTYPE):
    return torch.randn(*shape, device=DEVICE, dtype=dtype, requires_grad=True)


def one_pass(pass_, forward, leaves):
    """`forward` alone, or with the gradients of all its `leaves`."""
    if pass_ == "forward":
        for x in leaves:
            x.requires_grad_(False)
        return Run(torch.no_grad()(forward))
    douts = []

    def both():
        out = forward()
        if not douts:
            douts.append(torch.randn_like(out))
        return torch.autograd.grad(out, leaves, douts, allow_unused=True)

    return Run(both)


def shape_of(*sizes):
    return "×".join(map(str, sizes))
