"""The tuner times only settings that give the default's result."""

from functools import partial

import pytest
import torch

from attnzoo.fusion import Linear, Norm
from attnzoo.fusion.operators import mlp
from attnzoo.fusion.padding import Padding
from benchmarks import timing

tune = pytest.importorskip("benchmarks.tune")


def test_a_tile_that_leaves_channels_unwritten_is_rejected(device, monkeypatch):
    monkeypatch.setattr(tune.TRITON, "checks", None)
    torch.manual_seed(0)
    randn = partial(torch.randn, device=device)
    x, norm = randn(1, 2, 3, 96, dtype=tune.HALF), Norm(randn(96), randn(96), 1e-5)
    layers = Linear(randn(64, 96) / 10, None), Linear(randn(96, 64) / 8, None)
    with timing.own_stream(), torch.no_grad():
        [(call, _)] = tune.calls_in(lambda: mlp(x, norm, *layers, Padding(64, 64))).values()
        with tune.launching() as defaults:
            call()
        [knob] = defaults
        _, times, faults = tune.tune(call, knob, [{"depth": 64}, {"parts": 1}])
    assert [change for change, _ in times] == [{"depth": 64}]
    assert faults == [({"parts": 1}, "wrong")]
