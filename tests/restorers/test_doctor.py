"""`attnzoo doctor` lists the kernels that failed, and `--check` tries them all again."""

import json
import os
import subprocess
import sys

import pytest
import torch

import attnzoo
from attnzoo.dispatch import BACKENDS, verdicts
from restorers import checkup
from tests.restorers.fake_cuda import fake_cuda

pytestmark = pytest.mark.usefixtures("new_process")

# The check's own process imports this script again, and so gets the same faults.
FAULTY_PROGRAM = """
import ctypes
from attnzoo.backends.cpu.backend import CPU
from restorers.cli import main

mlp = CPU.kernels["mlp"]
CPU.kernels["mlp"] = mlp._replace(run=lambda *args: mlp.run(*args) * 1.01)
CPU.kernels["window_layer"] = CPU.kernels["window_layer"]._replace(
    run=lambda *args: ctypes.string_at(0)
)
if __name__ == "__main__":
    main()
"""


def test_a_failed_kernel_is_listed_until_it_passes_a_check(cli, monkeypatch, new_process):
    attnzoo.backend_status("cpu")
    kernels = BACKENDS["cpu"].kernels
    with monkeypatch.context() as patch, pytest.warns(attnzoo.KernelWarning):
        patch.setitem(kernels, "average_pool", kernels["average_pool"]._replace(run=lambda x, _: x))
        attnzoo.ops.average_pool(torch.ones(1, 4, 4, 1, 8), 2)
    new_process()
    assert "not used: average_pool(1×8, 2) in float32" in cli("doctor", "--device=cpu").out
    listed = json.loads(cli("doctor", "--json", "--device=cpu").out)["backends"]["cpu"]
    assert "is wrong" in listed["failed_kernels"][0]

    done = cli("doctor", "--check", "--preset", "swinir-light", "--device=cpu", "--json")
    report = json.loads(done.out)
    assert done.status == 0 and "average_pool" in report["earlier_faults"][0]
    assert {"window_layer", "box_attention"} < {
        x["kernel"].split("(")[0] for x in report["kernels"]
    }
    for row in report["kernels"]:
        assert row["used"] and 0 < row["error"] < 1e-4 and min(row["ms"], row["torch_ms"]) > 0
    assert "not used" not in cli("doctor", "--device=cpu").out


def test_the_report_outlives_a_crash_and_names_each_fault(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY_PROGRAM)
    command = [sys.executable, tmp_path / "faulty.py", "doctor", "--check", "--device=cpu"]
    environment = os.environ | {"PYTHONPATH": os.getcwd()}
    done = subprocess.run(
        [*command, "--preset=swinir-light"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 1 and "2 faults" in done.stdout, done.stderr
    rows = [line.split("|")[2:-1] for line in done.stdout.splitlines() if line.startswith("| `cpu")]
    faults = {
        row[0].strip(" `").split("(")[0]: row[1].strip(" `") for row in rows if "no" in row[-1]
    }
    assert faults.keys() == {"mlp", "window_layer"} and len(rows) > 4
    assert faults["window_layer"] == verdicts.CRASHED and "0.01" in faults["mlp"]


def test_graphs_are_checked_and_timed(monkeypatch, brief_timing):
    monkeypatch.setattr(checkup, "SIDE", 8)
    monkeypatch.setattr(verdicts, "time_every_kernel", False)  # so that it is put back
    with fake_cuda(), attnzoo.use_backend("portable"):
        rows = checkup._run_preset("swinir-light", torch.device("cpu"))
    assert [row["work"] for row in rows] == ["swinir-light, inference", "swinir-light, training"]
    assert all(row["fault"] is None and row["error"] < 1e-6 < row["eager_ms"] for row in rows)
    assert "| `swinir-light, training`" in checkup.Checkup({}, [], rows, []).markdown()


def test_an_unknown_preset_forgets_nothing(cli):
    attnzoo.ops.average_pool(torch.ones(1, 4, 4, 1, 8), 2)
    assert "did you mean 'swinir'" in cli("doctor", "--preset", "swinr", "--device=cpu").err
    assert verdicts.stored_verdicts(torch.device("cpu"))["cpu"]
