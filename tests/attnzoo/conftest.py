import pytest
import torch

from attnzoo import registry


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def own_registry(monkeypatch):
    """Blocks that a test registers are forgotten after it."""
    monkeypatch.setattr(registry, "_blocks", dict(registry._blocks))
