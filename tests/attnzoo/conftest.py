import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh():
    """A seed, and none of the compilations that earlier tests have used up."""
    torch.compiler.reset()
    torch.manual_seed(0)
