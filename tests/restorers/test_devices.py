"""Scoring and measuring leave the user's settings and profiler alone."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import attnzoo
import restorers
from attnzoo.dispatch import forced_backend
from restorers import files
from restorers.devices import peak_memory, true_float32
from restorers.models.opening import open_model
from restorers.restoring.inference import Inference

CPU = torch.device("cpu")

# In a process of its own, since torch's defaults can't be set again.
SETTINGS = """
import random, torch
from torch import backends as b
from restorers.devices import true_float32

ways = [
    *(f"torch.set_float32_matmul_precision({x!r})" for x in ("highest", "high", "medium")),
    *(f"b.{x}.allow_tf32 = {on}" for x in ("cuda.matmul", "cudnn") for on in (True, False)),
    *(f"b.{x}fp32_precision = 'tf32'" for x in ("", "cudnn.", "cuda.matmul.", "cudnn.conv.")),
    *(f"b.{x}fp32_precision = 'bf16'" for x in ("", "mkldnn.matmul.", "mkldnn.conv.")),
    "b.mkldnn.set_flags(_fp32_precision='bf16')",
    "b.fp32_precision = 'ieee'",
]
leaves = b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul, b.mkldnn.conv, b.mkldnn.rnn

def settings():
    found = [x.fp32_precision for x in (b, b.cudnn, b.mkldnn, *leaves)]
    olds = "b.cuda.matmul.allow_tf32", "b.cudnn.allow_tf32", "torch.get_float32_matmul_precision()"
    for old in olds:
        try:
            found.append(eval(old))
        except RuntimeError:
            found.append("raises")
    return found

def now_and_what_inherits():
    before, found = b.fp32_precision, [settings()]
    for b.fp32_precision in ("ieee", "tf32", before):
        found.append(settings())
    return found

for way in ["pass", *ways, *random.Random(0).choices(ways, k=500)]:
    exec(way)
    before = now_and_what_inherits()
    with true_float32(torch.device("cpu")):
        assert {x.fp32_precision for x in leaves} == {"ieee"}, way
        assert not b.cuda.matmul.allow_tf32, way
    assert now_and_what_inherits() == before, way
"""


def test_every_way_of_setting_precision_is_overruled_and_put_back():
    done = subprocess.run([sys.executable, "-c", SETTINGS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def medium_precision():
    torch.set_float32_matmul_precision("medium")
    torch.backends.mkldnn.conv.fp32_precision = "bf16"
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.mkldnn.conv.fp32_precision = "none"


def test_medium_precision_changes_no_score_and_stays_set(tiny, request):
    net = restorers.build("swinir-light", **tiny["model"] | {"dim": 32, "image_skip": False})
    plain = restorers.evaluate(net, tiny["test_data"], device="cpu")
    request.getfixturevalue("medium_precision")
    assert restorers.evaluate(net, tiny["test_data"], device="cpu") == plain
    assert torch.get_float32_matmul_precision() == "medium"


def test_scoring_that_overlaps_as_in_two_threads_puts_precision_back(medium_precision):
    first, second = true_float32(CPU), true_float32(CPU)
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert torch.get_float32_matmul_precision() == "highest"
    second.__exit__(None, None, None)
    assert torch.get_float32_matmul_precision() == "medium"


@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.filterwarnings("ignore:.*Profiler")
def test_the_users_profile_is_whole_and_the_tiles_the_same(warmup):
    net = restorers.build("teaformer-light", dim=8, depths=[1], num_heads=1, scale=2).eval()

    def restored():
        inference = Inference(open_model(net, 2), CPU, budget=1e7)
        return inference(np.zeros((200, 200, 3), np.uint8)).tiles, inference._bytes_per_pixel

    alone = restored()
    schedule = torch.profiler.schedule(wait=0, warmup=warmup, active=2 - warmup, repeat=1)
    with torch.profiler.profile(schedule=schedule, profile_memory=True) as profile:
        for _ in range(2):
            torch.ones(1).sinh()
            assert restored() == alone
            torch.ones(1).cosh()
            profile.step()
    names = [event.name for event in profile.events()]
    assert alone[0] > 1
    assert names.count("aten::sinh") == names.count("aten::cosh") == 2 - warmup


def windows_allocator():
    raise RuntimeError(
        "[enforce fail at alloc_cpu.cpp:121] data. "
        "DefaultCPUAllocator: not enough memory: you tried to allocate 4294967296 bytes."
    )


@pytest.mark.parametrize(
    "fail", [windows_allocator, lambda: torch.empty(2**60), lambda: np.empty(2**59)]
)
def test_any_lack_of_memory_makes_the_tiles_smaller(fail):
    net = nn.Identity()
    net.register_forward_pre_hook(lambda _, x: fail() if x[0].shape[-1] > 100 else None)
    image = np.random.default_rng(0).random((200, 200, 3), np.float32)
    output = Inference(open_model(net, 1), CPU)(image)
    assert output.tiles > 1
    np.testing.assert_allclose(output.pixels, image, atol=1e-6)


def test_memory_is_measured_on_the_callers_backend_inside_their_profiler():
    seen = []
    with attnzoo.use_backend("portable"), torch.profiler.profile():
        peak_memory(lambda: seen.append(forced_backend()), CPU)
    assert seen == ["portable"]


def test_on_windows_a_save_waits_for_a_reader(tmp_path, monkeypatch):
    refusals, replace = [PermissionError()] * 2, Path.replace

    def while_being_read(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", while_being_read)
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    files.write_atomically(tmp_path / "checkpoint", "new")
    assert (tmp_path / "checkpoint").read_text() == "new" and not refusals
