from importlib.util import find_spec

import pytest
import torch

import attnzoo
from attnzoo.symmetry import relative_error


@pytest.fixture(autouse=True)
def _fresh():
    """A seed, and none of the compilations that earlier tests have used up."""
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def sanitized(monkeypatch):
    """Triton's interpreter fails on an access out of bounds, and on a race between programs."""
    if find_spec("triton") and not torch.cuda.is_available():
        from .sanitizer import sanitize

        sanitize(monkeypatch)


@pytest.fixture
def fast_path_error():
    """A block's largest error, in its output or a gradient, against its definition in float64."""

    def results(block, x):
        y = block(x.requires_grad_())
        return y, *torch.autograd.grad(y.square().sum(), [x, *block.parameters()])

    def error(block, x):
        fast = results(block, x)
        with attnzoo.use_backend("reference"):
            wanted = results(block.double(), x.double())
        return max(map(relative_error, fast, wanted))

    return error
