import os

import pytest
import torch

from attnzoo import registry

# Triton reads this when a kernel is defined, so it must be set before anything imports one.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """No test writes into the user's cache, and every kernel is checked afresh."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTNZOO_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def device():
    """The GPU if there is one. On a CPU, Triton's kernels run in its interpreter."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def own_registry(monkeypatch):
    """Blocks that a test registers are forgotten after it."""
    monkeypatch.setattr(registry, "_blocks", dict(registry._blocks))
