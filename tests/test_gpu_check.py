"""`scripts/gpu-check` runs its stages in order, within their time limits, and resumes."""

import signal
import sys
import tarfile
from types import SimpleNamespace

import psutil
import pytest

from benchmarks import gpu_check
from benchmarks.stages import Runner, Stage, Step

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs process groups")

LONG = 600


def shell(*scripts, **options):
    return Step([["sh", "-c", script] for script in scripts], **options)


def saying(name, status=0, **options):
    return Stage(name, LONG, [shell(f"echo {name} >> said; exit {status}")], **options)


def outcomes(folder):
    return {name: record["outcome"] for name, record in Runner(folder).records.items()}


@pytest.fixture(autouse=True)
def _in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_fault_or_a_skip_leaves_later_stages_to_run_and_only_the_skip_is_tried_again(tmp_path):
    Runner(tmp_path).run([saying("a", 3), saying("b", why_not=lambda: "no data"), saying("c")])
    assert outcomes(tmp_path) == {"a": "failed", "b": "skipped", "c": "passed"}
    assert Runner(tmp_path).records["b"]["note"] == "no data"
    Runner(tmp_path).run([saying("a"), saying("b"), saying("c")])
    Runner(tmp_path).run([saying("a")], named=True)
    assert (tmp_path / "said").read_text().split() == ["a", "c", "b", "a"]
    assert set(outcomes(tmp_path).values()) == {"passed"}


def test_a_stage_that_would_not_fit_the_time_left_waits_for_the_next_call(tmp_path):
    stages = [saying("a"), saying("b"), saying("c")]
    for done in (["a"], ["a", "b"]):
        Runner(tmp_path).run(stages, seconds=LONG)
        assert list(outcomes(tmp_path)) == done


def test_an_overrun_keeps_its_output_and_leaves_no_process(tmp_path):
    deaf = shell(f"trap '' TERM; sleep {LONG} & echo $!; wait", output="child")
    stages = [Stage("slow", 1, [deaf, shell("echo late >> said")]), saying("next")]
    Runner(tmp_path, grace=0.2).run(stages)
    assert outcomes(tmp_path) == {"slow": "overran", "next": "passed"}
    assert (tmp_path / "said").read_text().split() == ["next"]
    child = int((tmp_path / "child").read_text())
    alive = [x for x in psutil.process_iter(["status"]) if x.info["status"] != "zombie"]
    assert not psutil.wait_procs([x for x in alive if x.pid == child], timeout=30)[1]


def test_a_stage_that_resumes_is_told_to_save_and_goes_on(tmp_path):
    step = shell(f"test -e saved && exit; trap 'touch saved; exit 1' TERM; sleep {LONG} & wait")
    seen = []
    runner = Runner(tmp_path, lambda records: seen.append(records["long"]["outcome"]))
    runner.run([Stage("long", 1, [step], stop=signal.SIGTERM, resumes=True)])
    assert (seen[0], seen[-1]) == ("unfinished", "passed")


def test_a_warm_up_may_fail_or_overrun(tmp_path):
    warm_up = shell("exit 1", f"sleep {LONG}", warm_up_seconds=0.2)
    Runner(tmp_path).run([Stage("a", LONG, [warm_up, shell("echo ran")])])
    assert outcomes(tmp_path) == {"a": "passed"}
    assert (tmp_path / "a.log").read_text().endswith("\nran\n")


def test_results_are_packed_into_two_files_without_weights(tmp_path):
    folder, packed = tmp_path / "out", tmp_path / "packed"
    runner = Runner(folder, lambda records: gpu_check.save(folder, packed, "A GPU", records))
    (folder / "model.safetensors").touch()
    runner.run([Stage("doctor", LONG, [shell("echo all is well", output="doctor.md")])])
    assert {path.name for path in packed.iterdir()} == {"summary.md", "results.tar.gz"}
    assert "all is well" in (packed / "summary.md").read_text()
    with tarfile.open(packed / "results.tar.gz") as archive:
        names = {name.removeprefix("./") for name in archive.getnames()}
    assert names == {".", "doctor.log", "doctor.md", "stages.json", "summary.md"}


def test_stages_are_under_nine_minutes_and_a_missing_dataset_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNZOO_DATA", str(tmp_path))
    options = SimpleNamespace(out=tmp_path, rehearse=True, data=["DIV2K"], test_data=None)
    stages = gpu_check.Stages(options).stages()
    assert tuple(stage.name for stage in stages) == gpu_check.STAGES
    assert max(stage.seconds for stage in stages) + Runner(tmp_path).grace < 9 * 60
    assert "DIV2K is not in the data root" in stages[-1].why_not()
