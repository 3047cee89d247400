import os
from functools import cache

import pytest
import torch

from attnzoo import registry
from attnzoo.dispatch import settings, verdicts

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


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """No kernel has been checked yet. Calling it forgets all that is not on disk."""
    monkeypatch.setenv("ATTNZOO_CACHE", str(tmp_path / "cache"))

    def restart():
        monkeypatch.setattr(verdicts, "store_for", cache(verdicts.Store))
        monkeypatch.setattr(verdicts, "_verdicts", {})
        monkeypatch.setattr(verdicts, "_warned", set())

    restart()
    return restart


@pytest.fixture
def gpu_route(monkeypatch):
    """Calls on a CPU go to the backends in the GPU's order, and so to Triton's interpreter."""
    pytest.importorskip("triton")
    if not torch.cuda.is_available():
        monkeypatch.setitem(settings.FASTEST_FIRST, "cpu", settings.FASTEST_FIRST["cuda"])
