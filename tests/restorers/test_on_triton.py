"""Whole restorers on the GPU's path, padded widths and all. Without a GPU it is interpreted."""

import copy
import json
from pathlib import Path

import pandas as pd
import pytest
import torch

import attnzoo
import restorers
from attnzoo.symmetry import relative_error
from attnzoo.testing import perturb
from restorers.data.images import read_image

pytest.importorskip("triton")

SWINIR = {"dim": 20, "depths": (2,), "num_heads": 2, "scale": 2, "attention": ["window", "tea"]}
RESTORMER = {"dim": 8, "depths": (0, 1), "num_heads": (1, 2), "refinement_depth": 1}

EQUIVARIANT = {"dim": 16, "depths": (1,), "num_heads": 2, "scale": 2}


@pytest.mark.parametrize(
    ("preset", "options"),
    [("swinir", SWINIR), ("restormer", RESTORMER), ("equivariant", EQUIVARIANT)],
)
def test_half_precision_stays_near_the_definition(preset, options, device):
    torch.manual_seed(0)
    net = perturb(restorers.build(preset, **options), 0.5).to(device)
    exact, image = copy.deepcopy(net).double(), torch.rand(1, 3, 7, 6, device=device)
    with attnzoo.use_backend("reference"):
        wanted = exact(image.double())
        wanted.square().sum().backward()
    with attnzoo.use_backend("triton"), attnzoo.record_backends() as used:
        with torch.autocast(device.type, torch.float16):
            found = net(image)
        found.square().sum().backward()
    assert (used, found.dtype) == ({"triton"}, torch.float32)
    assert relative_error(found, wanted) < 2e-3
    for (name, ours), theirs in zip(net.named_parameters(), exact.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 0.05, name


@pytest.fixture
def triton_tiny(tiny, gpu_route, photo, write_image, tmp_path):
    """With an image small enough for the interpreter."""
    write_image(tmp_path / "small" / "a.png", photo(7, 16, 16))
    model = tiny["model"] | {"depths": [1], "attention": {"name": "window", "window_size": 4}}
    return tiny | {
        "model": model,
        "test_data": str(tmp_path / "small"),
        "steps": 2,
        "batch_size": 1,
    }


def test_train_eval_and_restore_take_the_gpus_route(triton_tiny, cli, tmp_path):
    Path("run.yaml").write_text(json.dumps(triton_tiny))
    commands = [
        ("train", "run.yaml", "--out", "out"),
        ("eval", "out", "--data", "small", "--json"),
        ("restore", "small/a.png", "--model", "out", "-o", "big.png"),
    ]
    outputs = []
    for command in commands:
        with attnzoo.record_backends() as used:
            outputs.append(cli(*command))
        assert (outputs[-1].status, used) == (0, {"triton"}), outputs[-1].err
    with attnzoo.use_backend("reference"):
        wanted = restorers.evaluate("out", "small")
        restorers.restore("small/a.png", "wanted.png", model="out")
    assert json.loads(outputs[1].out)["psnr"] == pytest.approx(wanted.psnr, abs=0.01)
    assert abs(read_image(Path("big.png")).astype(int) - read_image(Path("wanted.png"))).max() <= 1


def test_ablate_runs_to_its_table_on_triton(triton_tiny, cli):
    del triton_tiny["model"]["attention"]
    rows = {"window": {"name": "window", "window_size": 4}}
    rows["tea"] = {"name": "tea", "window_size": 3, "grid": 2}
    study = triton_tiny | {"rows": rows, "seeds": [0], "latency_size": 8, "diagnostics": False}
    Path("study.yaml").write_text(json.dumps(study))
    done = cli("ablate", "study.yaml", "--out", "triton")
    assert done.status == 0 and "tea" in done.out, done.err
    with attnzoo.use_backend("reference"):
        assert cli("ablate", "study.yaml", "--out", "reference").status == 0
    found, wanted = (pd.read_csv(Path(out, "results.csv")) for out in ("triton", "reference"))
    assert list(found.backend) == ["torch", "triton", "triton"]  # bicubic comes first
    assert list(found.psnr) == pytest.approx(list(wanted.psnr), abs=0.02)
