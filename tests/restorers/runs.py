"""What the trainer's tests ask of a run's folder, and ways to break a run."""

import json
import os
import signal
import sys
from itertools import count
from pathlib import Path

import torch

from restorers.models.checkpoint import read_header
from restorers.training.step import TrainingStep
from tests.restorers.launching import command

RUN = "teaformer-light/seed-0"


def same_weights(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def assert_close_weights(a, b):
    """Adam turns the rounding in a gradient near zero into a small part of a whole step."""
    torch.testing.assert_close(a.state_dict(), b.state_dict(), atol=2e-5, rtol=0)


def log_of(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def column(folder, key):
    return {line["step"]: line[key] for line in log_of(folder) if key in line}


def saved_step(folder):
    return read_header(folder / "checkpoint.safetensors")["training"]["step"]


def board_of(folder, kind="Scalars", tag="train/loss"):
    """The points that TensorBoard shows."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), {"images": 0}).Reload()
    return getattr(events, kind)(tag)


def call_before_step(number, action, patch=setattr):
    """`action(step)` is called once, before the `number`-th step from now."""
    original, calls = TrainingStep.__call__, count(1)

    def call(self, degraded, clean, lr, *arguments):
        if lr and next(calls) == number:  # a user's block is first tried with lr=0
            action(self)
        return original(self, degraded, clean, lr, *arguments)

    patch(TrainingStep, "__call__", call)


def crash(_):
    raise RuntimeError("power cut")


def signalled(ranks, step, numbers, *arguments):
    """The command, with these signals for these ranks before a step."""

    def send(_):
        for number in numbers:
            signal.raise_signal(number)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if int(os.environ.get("RANK", 0)) in ranks:
        call_before_step(step, send)
    command(*arguments)


def killed(calls, lines, *arguments):
    """The command, with a SIGKILL so many of the trainer's lines after these calls, in order."""
    awaited, passed = list(calls), count()

    def on_line(frame, event, _):
        if not awaited and next(passed) == lines:
            os.kill(os.getpid(), signal.SIGKILL)
        return on_line

    def on_call(frame, *_):
        file = frame.f_code.co_filename
        if f"restorers{os.sep}" not in file or Path(file).stem not in ("loop", "store", "files"):
            return None
        if awaited and frame.f_code.co_name == awaited[0]:
            del awaited[0]
        return on_line

    sys.settrace(on_call)
    command(*arguments)
