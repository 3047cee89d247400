"""Kills, signals, rival runs, and folders that an earlier version wrote."""

import random
import shutil
import signal
from pathlib import Path

import pytest
import torch
import yaml
from torch.utils.tensorboard import SummaryWriter

import restorers
from restorers.evaluation import scoring
from restorers.models.checkpoint import read_checkpoint
from restorers.training import loop, trainer
from tests.restorers.fake_cuda import fake_cuda
from tests.restorers.launching import Child, command
from tests.restorers.runs import (
    RUN,
    board_of,
    call_before_step,
    column,
    crash,
    killed,
    same_weights,
    saved_step,
    signalled,
)


@pytest.fixture
def train(tiny, tmp_path):
    """`train(out, **keys)` gives the arguments of the command."""

    def arguments(out, **keys):
        (tmp_path / "a.yaml").write_text(yaml.dump(tiny | keys))
        return ["train", tmp_path / "a.yaml", "--device", "cpu", "--out", tmp_path / out]

    return arguments


def test_twenty_kills_at_random_moments_lose_nothing(train, tiny, tmp_path, block_file):
    keys = {
        "model": tiny["model"] | {"attention": {"name": f"{block_file}:RowAttention", "drop": 0.5}},
        "stages": [{"start": 20, "patch_size": 12, "batch_size": 3}],
        "val_data": tiny["test_data"],
    }
    keys |= {"steps": 120, "checkpoint_every": 2, "log_every": 1, "val_every": 5, "accumulate": 2}
    draw = random.Random(0)
    places = ["open", "_train", "append", "write_atomically", "_write", "_validate", "save_if_best"]
    moments = [
        (["_train"] * draw.randrange(7) * (place != "open") + [place], draw.randrange(12))
        for place in draw.sample(places * 3, 17)
    ]
    moments += [(["save_final", "_write"], 1), (["save_final", "_write"], 6), (["tidy"], 0)]
    for calls, lines in moments:
        child = Child(killed, calls, lines, *train("killed", **keys))
        assert child.wait() == -signal.SIGKILL, (calls, lines, child.err)
    for out in ("killed", "whole"):
        assert Child(command, *train(out, **keys)).wait() == 0
    broken, whole = (tmp_path / out / RUN for out in ("killed", "whole"))
    for name in ("model.safetensors", "best.safetensors"):
        nets = (
            restorers.load(x / name, blocks=f"{block_file}:RowAttention") for x in (broken, whole)
        )
        assert same_weights(*nets)
    for key in ("loss", "val_psnr"):
        assert column(broken, key) == column(whole, key)
    assert len((broken / "log.jsonl").read_text().splitlines()) == 120
    assert [point.step for point in board_of(broken)] == list(range(1, 121))
    left = {file.name for file in broken.iterdir() if "tfevents" not in file.name} - {".lock"}
    assert left == {"run.json", "log.jsonl", "model.safetensors", "best.safetensors"}


def test_each_signal_saves_first_even_if_it_comes_twice(train, tmp_path):
    for step, name in enumerate(["SIGTERM", "SIGUSR1", "SIGHUP"], 1):
        number = getattr(signal, name)
        child = Child(signalled, [0], 1, [number, number], *train("out"))
        assert child.wait() == -number, child.err
        assert saved_step(tmp_path / "out" / RUN) == step


def test_a_second_ctrl_c_does_not_wait(train, tmp_path):
    assert Child(signalled, [0], 2, [signal.SIGINT] * 2, *train("out")).wait() == 130
    assert not (tmp_path / "out" / RUN / "checkpoint.safetensors").exists()


def test_a_validation_that_fails_costs_no_step_and_is_made_up(tiny, tmp_path, monkeypatch):
    config = tiny | {"val_data": tiny["test_data"], "val_every": 2}
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="power cut"):
        patch.setattr(loop._Loop, "_validate", crash)
        restorers.train(config, tmp_path / "out", device="cpu")
    assert saved_step(tmp_path / "out" / RUN) == 2
    resumed, whole = (restorers.train(config, tmp_path / x, device="cpu") for x in ("out", "whole"))
    assert column(resumed.folder, "val_psnr") == column(whole.folder, "val_psnr")
    assert column(resumed.folder, "loss") == column(whole.folder, "loss")


def test_best_weights_outlive_a_lost_checkpoint(tiny, tmp_path):
    folder = restorers.train(tiny, tmp_path / "out", val_data=tiny["test_data"]).folder
    best = (folder / "best.safetensors").read_bytes()
    (folder / "model.safetensors").unlink()
    restorers.train(tiny, tmp_path / "out")
    assert (folder.with_name("old-1-seed-0") / "best.safetensors").read_bytes() == best
    assert not (folder / "best.safetensors").exists()


@pytest.mark.parametrize("key", ["val_data", "test_data"])
def test_scoring_has_the_memory_that_the_steps_held(tiny, tmp_path, monkeypatch, key):
    def score(*arguments, **options):
        held.append((steps[0].mode, steps[0].net.first.weight.grad))
        return scoring.score(*arguments, **options)

    steps, modes, held = [], [], []
    call_before_step(
        4, lambda step: steps.append(step) or modes.append(step.mode), monkeypatch.setattr
    )
    for module in (loop, trainer):
        monkeypatch.setattr(module, "score", score)
    config = tiny | {"test_data": [], key: tiny["test_data"]}
    with fake_cuda():
        restorers.train(config, tmp_path / "out", device="cpu")
    assert (modes, set(held)) == (["graph"], {("eager", None)})


def test_a_slow_run_saves_by_the_clock(tiny, tmp_path, monkeypatch):
    call_before_step(4, crash, monkeypatch.setattr)
    with pytest.raises(RuntimeError, match="power cut"):
        restorers.train(tiny, tmp_path / "out", checkpoint_minutes=1e-9)
    assert saved_step(tmp_path / "out" / RUN) == 3


def test_where_locks_do_not_hold_the_earlier_run_stops(tiny, tmp_path, monkeypatch):
    def rival(_):
        (tmp_path / "out" / RUN / ".lock").unlink()
        finished.append(restorers.train(tiny, tmp_path / "out", lr=5e-3).net)

    finished = []
    call_before_step(2, rival, monkeypatch.setattr)
    with pytest.raises(ValueError, match="taken over by another run"):
        restorers.train(tiny, tmp_path / "out")
    assert same_weights(restorers.load(tmp_path / "out"), finished[0].cpu())


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(Path(__file__).with_name("released"), tmp_path / "released")


def test_a_finished_run_of_the_first_release_is_reused(released, monkeypatch):
    call_before_step(1, crash, monkeypatch.setattr)
    before = restorers.load(released / "finished")
    again = restorers.train(released / "run.yaml", released / "finished", device="cpu")
    assert same_weights(again.net, before)
    with pytest.raises(ValueError, match=r"\(constant_steps was 0, now 2\)"):
        restorers.train(released / "run.yaml", released / "finished", constant_steps=2)


def test_a_run_of_the_first_release_resumes_and_ends_where_it_did(released, capsys):
    trained = restorers.train(released / "run.yaml", released / "halfway", device="cpu")
    assert "resuming from step 4" in capsys.readouterr().err
    expected = restorers.load(released / "finished").state_dict()
    torch.testing.assert_close(trained.net.state_dict(), expected, atol=2e-4, rtol=0)
    for key in ("loss", "val_psnr"):
        logged = column(released / "finished/run/seed-0", key)
        assert column(trained.folder, key) == pytest.approx(logged, rel=1e-4)


def test_tensorboard_forgets_what_an_older_release_wrote_after_its_checkpoint(released):
    folder = released / "halfway/run/seed-0"
    with SummaryWriter(folder) as writer:
        for step in range(1, 7):
            writer.add_scalar("train/loss", 9, step)
    events = next(folder.glob("events*")).rename(folder / "events.out.tfevents.1000")
    path = folder / "checkpoint.safetensors"
    header, tensors = read_checkpoint(path, training=True)
    position = header["training"] | {"board_bytes": {events.name: 100}}
    restorers.save(restorers.load(path), path, training=position, training_tensors=tensors)
    restorers.train(released / "run.yaml", released / "halfway", device="cpu", log_every=1)
    points = board_of(folder)
    assert [point.step for point in points] == list(range(1, max(column(folder, "loss")) + 1))
    assert [point.step for point in points if point.value == 9] == [1, 2, 3, 4]
