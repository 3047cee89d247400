"""A process for each core, which gives the same table, and stops as one process does."""

import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import yaml

import attnzoo
import restorers
from restorers.ablation import workers
from restorers.ablation.config import AblationConfig
from restorers.training.data_module import read_data
from restorers.training.run import Run

pytestmark = pytest.mark.usefixtures("brief_timing", "no_page")


def test_workers_give_the_same_table_and_outlive_a_crash(study, tmp_path, block_file):
    fault = f"""
        print('noise')
        if os.getpid() != {psutil.Process().pid} and self.drop.p:
            os._exit(3)
        q, k, v ="""
    source = block_file.read_text().replace("        q, k, v =", fault)
    block_file.write_text("import os" + source)
    rows = {"window": "window", "mine": f"{block_file}:RowAttention"}
    alone = restorers.ablate(study, tmp_path / "alone", rows=rows, device="cpu").results
    rows["crash"] = {"name": rows["mine"], "drop": 0.1}
    with pytest.raises(ValueError, match="crash failed: its process ended with 3") as raised:
        restorers.ablate(study, tmp_path / "out", rows=rows, processes=2, device="cpu")
    assert list(raised.value.ablation.results.psnr[:3]) == pytest.approx(list(alone.psnr), abs=1e-5)
    assert not any("workers" in " ".join(x.cmdline()) for x in psutil.Process().children())


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")
def test_a_signal_to_the_command_saves_each_workers_run(study, tmp_path):
    study |= {"steps": 10**6, "processes": 2, "log_every": 1, "seeds": 0, "tensorboard": False}
    (tmp_path / "a.yaml").write_text(yaml.dump(study))
    arguments = ["ablate", tmp_path / "a.yaml", "--device", "cpu", "--out", tmp_path / "out"]
    with subprocess.Popen([sys.executable, "-m", "restorers", *arguments]) as command:
        while len(list(tmp_path.glob("out/*/seed-0/log.jsonl"))) < 2:
            assert command.poll() is None
            time.sleep(0.1)
        children = psutil.Process(command.pid).children()
        command.terminate()
    assert command.returncode == -signal.SIGTERM and not any(x.is_running() for x in children)
    assert len(list(tmp_path.glob("out/*/seed-0/checkpoint.safetensors"))) == 2


def test_the_number_of_workers_follows_cores_and_memory(study, tmp_path, monkeypatch, own_registry):
    def count(**keys):
        config = AblationConfig(**study | {"steps": 100} | keys)
        runs = [Run(config.run(x, seed), tmp_path) for x in config.rows for seed in config.seeds]
        return workers.worker_count(config, runs, read_data(config, 2, 3))

    size = psutil.Process().memory_info().rss
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(workers, "free_memory", lambda: 20 * size)
    assert (count(), count(seeds=0), count(steps=5), count(processes=1)) == (3, 2, 1, 1)
    assert count(batch_size=4096, patch_size=24, model=study["model"] | {"dim": 128}) < 3

    @attnzoo.register("in-a-notebook")
    class Mine(attnzoo.QKVAttention):
        pass

    assert count(rows=["window", "in-a-notebook"], processes=2) == 1
