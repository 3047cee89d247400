"""Triton's kernels compile for GPUs that aren't here, and fit their shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from restorers.models import PRESETS

pytest.importorskip("triton")

KILOBYTES = {80: 163, 86: 99, 90: 227, 120: 99}
AMPERE = (80, 86)  # in one process, which compiles their common kernels once


def compiled(gpus, subjects, *options):
    """What was launched, by GPU and work. The interpreter's process can't compile."""
    script = [sys.executable, "-m", "tests.attnzoo.compile_without_gpu", "--subjects"]
    done = subprocess.run(
        [*script, *subjects.split(), "--gpus", *map(str, gpus), *options],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    found = {(x["gpu"], x["work"]): x for x in map(json.loads, done.stdout.splitlines())}
    for (gpu, work), each in found.items():
        assert 0 < max(each["shared_memory"].values()) <= KILOBYTES[gpu] * 1024, (gpu, work)
        assert not each["refusals"], (gpu, work)
    return found


@pytest.mark.parametrize("gpus", [AMPERE, (90,), (120,)], ids=str)
def test_every_preset_runs_its_attention_on_kernels_that_fit(gpus):
    """That includes `teaformer-unet` and `restormer`, scored with heads of 96 in 99 KB."""
    found = compiled(gpus, "presets")
    assert found.keys() == {(gpu, preset) for gpu in gpus for preset in PRESETS}
    assert all(len(each["shared_memory"]) > 20 for each in found.values())


def test_the_widest_heads_that_are_accepted_fit():
    found = compiled([*AMPERE, 90], "heads")
    assert {key: each["head"] for key, each in found.items() if each["head"] != 128} == {
        (80, "tea grid 8, float32, backward"): 64,
        (80, "downsampled grid 8, float32, backward"): 64,
        (86, "sliding, float32, backward"): 64,
        (86, "window, float32, backward"): 64,
        (86, "tea, float32, backward"): 64,
        (86, "tea grid 8, float32, backward"): 32,
        (86, "downsampled grid 8, float32, backward"): 32,
        (90, "tea grid 8, float32, backward"): 64,
        (90, "downsampled grid 8, float32, backward"): 64,
    }


def test_kernels_compile_for_hopper_once_for_all_sizes_and_without_races():
    first, *later = (x["shared_memory"] for x in compiled([90], "sizes", "--machine-code").values())
    assert len(first) > 30
    assert [each.keys() - first.keys() for each in later] == [set(), set()]


def test_oblong_tiles_and_a_paired_bias_compile_for_hopper_without_races():
    works = "4×16 with a halo, heads of 30", "anchors ask, heads of 45"
    found = compiled([90], "windows", "--machine-code", "--only", *works)
    assert found.keys() == {(90, work) for work in works}
    assert all(len(each["shared_memory"]) >= 6 for each in found.values())


def test_the_fields_blocks_and_listed_keys_fit_an_rtx_card():
    """`topk` in float32, whose default is its largest window, needs the most of any."""
    blocks = "overlapping, float32", "permuted, bfloat16", "topk, float32"
    works = *blocks, "16 listed, heads of 30, bfloat16"
    found = compiled([86], "blocks sparse", "--only", *works)
    assert found.keys() == {(86, work) for work in works}
