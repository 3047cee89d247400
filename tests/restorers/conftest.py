import os
from pathlib import Path
from types import SimpleNamespace

import cv2
import pytest

from restorers.cli import main
from restorers.data.datasets import find_datasets
from restorers.data.images import read_image

USER_BLOCK = """
import torch
from torch import nn


class RowAttention(nn.Module):
    def __init__(self, dim, drop=0.0):
        super().__init__()
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)
        self.drop = nn.Dropout(drop)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        weights = torch.softmax(q @ k.mT * 0.25, dim=-1)
        return self.drop(self.proj(weights @ v))
"""


@pytest.fixture(scope="session")
def public_data():
    root = os.environ.get("ATTNZOO_DATA")
    if not root or not Path(root, "Set5").is_dir():
        pytest.skip("ATTNZOO_DATA does not hold Set5")
    return Path(root)


@pytest.fixture(scope="session")
def write_image():
    def write(path, image):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(cv2.imencode(path.suffix, image[..., ::-1])[1])
        return path

    return write


@pytest.fixture(scope="session")
def photo():
    """`photo(n)` is the n-th of 25 different crops of a real picture."""
    image = read_image(find_datasets("photos-test")[0].files[0])

    def crop(index, height=48, width=56):
        top, left = (80 * place + 20 for place in divmod(index, 5))
        return image[top : top + height, left : left + width]

    return crop


@pytest.fixture
def tiny(tmp_path, photo, write_image):
    """A config that trains in a blink, with its images in `tmp_path`."""
    for index in range(5):
        write_image(tmp_path / ("train" if index < 3 else "test") / f"{index}.png", photo(index))
    return {
        "model": {"scale": 2, "dim": 8, "depths": [2], "num_heads": 1, "image_skip": True},
        "data": str(tmp_path / "train"),
        "test_data": str(tmp_path / "test"),
        "steps": 4,
        "patch_size": 8,
        "batch_size": 2,
        "lr": 1e-3,
    }


@pytest.fixture
def block_file(tmp_path, own_registry):
    path = tmp_path / "my blocks" / "rows.py"
    path.parent.mkdir()
    path.write_text(USER_BLOCK)
    return path


@pytest.fixture
def brief_timing(monkeypatch):
    monkeypatch.setattr("restorers.evaluation.cost._LEAST_SECONDS", 0)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch, brief_timing):
    """Runs the command in this process, from `tmp_path`."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stopped.value.code, out=out, err=err)

    return run


@pytest.fixture
def no_page(request, monkeypatch):
    """Drawing takes longer than these studies do, so only tests that ask for `page` draw."""
    if "page" not in request.fixturenames:
        monkeypatch.setattr("restorers.ablation.report.page", lambda *_: "")
        monkeypatch.setattr("restorers.ablation.figures.draw", lambda *_: {})
    monkeypatch.setattr("restorers.ablation.figures.save", lambda *_: None)


@pytest.fixture
def page(tmp_path):
    return lambda: (tmp_path / "out/results.html").read_text("utf-8")


@pytest.fixture
def study(tiny):
    rows = {"seeds": [0, 1], "rows": ["window", "sliding"]}
    return tiny | rows | {"steps": 2, "latency_size": 8, "diagnostics": False, "compile": False}
