"""A peer that we wrote must compute what it is timed against."""

import pytest
import torch

from attnzoo import registry
from attnzoo.testing import perturb
from benchmarks.sdpa_forms import DIM, build, on_sdpa
from benchmarks.targets import ON_SDPA


@pytest.mark.parametrize("name", ON_SDPA)
def test_a_block_on_sdpa_has_the_same_mathematics(name, monkeypatch):
    monkeypatch.setattr(registry, "_blocks", dict(registry._blocks))
    block, x = perturb(build(name)).double(), torch.randn(1, 32, 32, DIM, dtype=torch.float64)
    with torch.no_grad():
        torch.testing.assert_close(on_sdpa()(block)(x), block(x))
