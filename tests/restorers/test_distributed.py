import json
import os
import signal
import time

import pytest
import torch
import yaml

import restorers
from restorers.files import exclusive
from restorers.models.checkpoint import read_checkpoint
from restorers.training.process_group import ProcessGroup, join_group
from tests.restorers.launching import command, ranks, torchrun
from tests.restorers.runs import (
    RUN,
    assert_close_weights,
    board_of,
    call_before_step,
    column,
    crash,
    log_of,
    same_weights,
    saved_step,
    signalled,
)

SPARE_WEIGHT = """

class Spare(RowAttention):
    def __init__(self, dim):
        super().__init__(dim)
        self.unused = nn.Linear(2, 2)
"""


@pytest.fixture
def job(tiny, tmp_path):
    """Writes the config, with batches that two processes can't halve. Gives the arguments."""

    def write(**keys):
        stages = [{"start": 4, "patch_size": 10, "batch_size": 5}]
        config = tiny | {"steps": 6, "batch_size": 3, "stages": stages, "log_every": 1}
        config |= {"val_data": tiny["test_data"], "val_every": 3, "clip_norm": 0.01} | keys
        (tmp_path / "a.yaml").write_text(yaml.dump(config))
        return ["train", tmp_path / "a.yaml", "--device", "cpu", "--out", tmp_path / "out"]

    return write


def alone(tmp_path, out="alone"):
    return restorers.train(tmp_path / "a.yaml", tmp_path / out, device="cpu")


def finish(children, status=0):
    assert [child.wait() for child in children] == [status] * len(children), [
        child.err for child in children
    ]
    return children


@pytest.mark.parametrize(("nodes", "processes"), [(1, 2), (2, 1)])
def test_torchrun_reaches_the_weights_of_one_process(job, tiny, tmp_path, nodes, processes):
    launchers = finish(torchrun(*job(), "--json", nodes=nodes, processes=processes))
    folder, single = tmp_path / "out" / RUN, alone(tmp_path)
    assert_close_weights(restorers.load(folder), single.net)
    assert column(folder, "loss") == pytest.approx(column(single.folder, "loss"), rel=1e-5)
    assert [point.step for point in board_of(folder)] == [line["step"] for line in log_of(folder)]
    assert len(log_of(folder)) == 6
    printed = json.loads("".join(launcher.out for launcher in launchers))  # so, printed once
    assert "".join(launcher.err for launcher in launchers).count("step 6/6") == 1
    scored = restorers.evaluate(folder, tiny["test_data"], device="cpu").psnr
    assert printed["psnr"] == column(folder, "val_psnr")[6] == pytest.approx(scored, abs=1e-4)


def test_a_run_goes_on_with_other_processes_and_memory_settings(job, tiny, tmp_path, block_file):
    block_file.write_text(block_file.read_text() + SPARE_WEIGHT)
    keys = {"model": tiny["model"] | {"attention": f"{block_file}:Spare"}, "weight_decay": 0.5}
    legs = [(2, [1], {}), (1, [0], {"accumulate": 3}), (2, [0], {"recompute": True})]
    for index, (count, told, memory) in enumerate(legs):
        arguments = job(**keys, **memory, steps=9)
        with ranks(count, signalled, told, 2, [signal.SIGTERM], *arguments) as children:
            finish(children, -signal.SIGTERM)
        assert saved_step(tmp_path / "out" / RUN) == 2 * index + 2
    with ranks(3, command, *job(**keys, steps=9, accumulate=2, recompute=True)) as children:
        finish(children)
    job(**keys, steps=9)
    assert_close_weights(alone(tmp_path, "out").net, alone(tmp_path).net)
    processes = column(tmp_path / "out" / RUN, "processes")
    assert [processes[step] for step in (1, 3, 5, 7)] == [2, 1, 2, 3]


def test_noise_and_mixup_are_those_of_one_process(job, tiny, tmp_path):
    model = tiny["model"] | {"preset": "swinir-light", "scale": 1, "in_channels": 1}
    with ranks(2, command, *job(task="denoising", mixup=1.2, model=model)) as children:
        leader, other = finish(children)
    assert_close_weights(restorers.load(tmp_path / "out"), alone(tmp_path).net)
    assert "identity" in leader.out
    assert other.out == ""
    assert "Training data" in leader.err and "Training data" not in other.err


def test_each_process_has_its_own_generator_and_gets_it_back(job, tiny, tmp_path, block_file):
    block = f"{block_file}:RowAttention"
    arguments = job(model=tiny["model"] | {"attention": {"name": block, "drop": 0.5}})
    with ranks(2, signalled, [0, 1], 3, [signal.SIGINT] * 2, *arguments) as children:
        finish(children, 130)
    saved = read_checkpoint(tmp_path / "out" / RUN / "checkpoint.safetensors", training=True)[1]
    assert saved["random/cpu"][:8].tolist() != saved["random/cpu/1"][:8].tolist()  # their seeds
    for out in ("out", "whole"):
        with ranks(2, command, *arguments, "--out", tmp_path / out) as children:
            finish(children)
    assert same_weights(*(restorers.load(tmp_path / x, blocks=block) for x in ("out", "whole")))
    assert list(column(tmp_path / "out" / RUN, "val_psnr")) == [3, 6]


def test_a_scheduler_that_signals_every_process_gets_a_checkpoint(job, tmp_path):
    never = dict.fromkeys(["steps", "checkpoint_every", "val_every"], 10**6)
    (launcher,) = torchrun(*job(**never))
    folder = tmp_path / "out" / RUN
    while launcher.process.is_alive() and not (folder / "log.jsonl").exists():
        time.sleep(0.05)
    assert launcher.process.is_alive(), launcher.err
    for process in [*launcher.workers(), launcher.process]:
        process.terminate()
    assert launcher.wait() != 0
    assert saved_step(folder) == log_of(folder)[-1]["step"]


def failing_in(rank, *arguments):
    if os.environ["RANK"] == str(rank):
        call_before_step(5, crash)
    command(*arguments)


@pytest.mark.parametrize("rank", [0, 1])
def test_when_one_process_fails_the_other_stops(job, tmp_path, rank):
    with ranks(2, failing_in, rank, *job()) as children:
        assert "power cut" in finish(children, 1)[rank].err
    assert saved_step(tmp_path / "out" / RUN) == 4  # where the next stage begins


def with_own_rate(*arguments):
    command(*arguments, "--set", f"lr={int(os.environ['RANK']) + 1}")


@pytest.mark.parametrize(
    ("function", "keys", "message"),
    [
        (command, {}, "in use by another run"),
        (command, {"batch_size": 1}, "1 is too few for 2"),
        (with_own_rate, {}, "process 1 has another run than process 0 (lr was 1.0, now 2.0)"),
    ],
)
def test_a_refusal_reaches_every_process(job, tmp_path, function, keys, message):
    with exclusive(tmp_path / "out" / RUN), ranks(2, function, *job(**keys)) as children:
        assert all(message in child.err for child in finish(children, 1))


def share_out():
    with join_group("cpu") as group:
        print(
            group.map(lambda n: n * n, range(5)),
            group.map(str, []),
            group.on_main(lambda: group.rank),
        )
        with pytest.raises(ZeroDivisionError):
            group.map(lambda n: 1 / n, [2, 1, 0])
    with join_group("cpu") as group:  # a program may train several times
        print(group.all_gather(group.rank))


def test_a_process_group_returns_all_results_and_errors_everywhere():
    with ranks(2, share_out) as children:
        assert {child.out for child in finish(children)} == {"[0, 1, 4, 9, 16] [] 0\n[0, 1]\n"}


@pytest.mark.parametrize(("total", "size"), [(8, 8), (5, 2), (40, 7)])
def test_the_processes_take_different_samples_and_leave_none(total, size):
    group, shares = ProcessGroup(torch.device("cpu")), []
    for group.rank in range(size):
        group.world_size = size
        shares.append(range(total)[group.share(total)])
    assert [sample for share in shares for sample in share] == list(range(total))
    assert {len(share) for share in shares} <= {total // size, -(-total // size)}
