"""A task and a metric are each one object in a table, and then work in every command."""

import json

import numpy as np
import pytest
import torch

import restorers
from restorers.metrics import METRICS, Metric
from restorers.tasks import TASKS, Task


class Subsampling(Task):
    name = title = "subsampling"
    enlarges = True

    dead_share: float = 0.0

    def degrade(self, image, random):
        kept = image[:: self.scale, :: self.scale]
        return kept * (random.random(kept.shape) >= self.dead_share)


@pytest.fixture
def config(tiny, monkeypatch):
    largest = Metric(lambda x, y: float(np.abs(x - y).max()), digits=1, better="lower")
    monkeypatch.setitem(TASKS, Subsampling.name, Subsampling)
    monkeypatch.setitem(METRICS, "largest", largest)
    return tiny | {"task": "subsampling", "dead_share": 0.2, "metrics": "psnr,largest"}


def test_a_checkpoint_carries_its_tasks_keys_to_every_command(config, tmp_path, cli):
    trained = restorers.train(config, tmp_path / "runs", device="cpu")
    intact = restorers.evaluate("bicubic", "test", scale=2, task="subsampling")
    assert trained.baseline.psnr < intact.psnr - 3

    arguments = ("eval", "runs", "--data", "test", "--metrics", "largest", "--device", "cpu")
    assert json.loads(cli(*arguments, "--json").out)["largest"] == trained.scores.largest
    assert cli(*arguments, "--save", "a.csv").out.split()[-1] == f"{trained.scores.largest:.1f}"
    assert "largest" in (tmp_path / "a.csv").read_text()
    assert cli("restore", "test", "-o", "out", "--model", "runs").status == 0

    seen = []
    trained.net.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    restorers.diagnose(trained.net, only="equivariance", size=48)
    assert (seen[-1] == 0).float().mean() == pytest.approx(0.2, abs=0.03)


def test_a_tasks_keys_are_checked_and_are_part_of_the_identity(config, tmp_path):
    restorers.train(config, tmp_path / "runs")
    for changes, message in (
        ({"dead_share": 0}, "task.dead_share was 0.2, now 0"),
        ({"dead_share": "many"}, "config key dead_share"),
        ({"dead_shar": 0}, "did you mean 'dead_share'"),
        ({"task": "sr"}, "is for subsampling"),
    ):
        with pytest.raises(ValueError, match=message):
            restorers.train(config | changes, tmp_path / "runs")


def test_an_ablation_ranks_by_a_metrics_direction(config, tmp_path, brief_timing):
    study = config | {"rows": ["window"], "seeds": [0], "latency_size": 8, "diagnostics": False}
    ablation = restorers.ablate(study, tmp_path / "runs", device=torch.device("cpu"))
    assert ablation.results["largest"].gt(0).all()
    assert r"LARGEST\,$\downarrow$" in (tmp_path / "runs/results.tex").read_text()
