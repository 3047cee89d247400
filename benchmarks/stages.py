"""Runs commands in stages with time limits, and records in a folder how far it has come."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

GRACE_SECONDS = 25  # for a stopped command to save what it has
PASSED, FAILED, OVERRAN, SKIPPED, UNFINISHED = (
    "passed",
    "failed",
    "overran",
    "skipped",
    "unfinished",
)
DONE = (PASSED, FAILED, OVERRAN)
"""Only its name runs such a stage again, or a bad one would keep the later ones from running."""


class Step(NamedTuple):
    """Commands that run side by side."""

    commands: Sequence[Sequence[str]]
    environment: dict[str, str] | None = None
    output: str | None = None
    """The file for their standard output, if that is a result. All else goes to the stage's log."""
    warm_up_seconds: float | None = None
    """For a step that only fills caches: it gets this long, and its faults don't count."""


class Stage(NamedTuple):
    name: str
    seconds: float
    steps: Sequence[Step]
    why_not: Callable[[], str | None] = lambda: None
    stop: signal.Signals = signal.SIGTERM
    resumes: bool = False
    """Its commands go on where they were stopped, so it is run until they finish."""


class Runner:
    """`saved` is called whenever `records`, each stage's latest outcome, has changed."""

    def __init__(self, folder, saved=lambda records: None, grace=GRACE_SECONDS):
        self.folder, self.saved, self.grace = folder, saved, grace
        self._file = folder / "stages.json"
        self.records = json.loads(self._file.read_text()) if self._file.exists() else {}
        folder.mkdir(parents=True, exist_ok=True)

    def outcome(self, stage):
        return self.records.get(stage.name, {}).get("outcome")

    def run(self, stages, seconds=math.inf, named=False):
        """Runs the stages that aren't done, or if they are `named`, each of them once."""
        end, first = time.monotonic() + seconds - self.grace, True
        for stage in stages:
            if self.outcome(stage) in DONE and not named:
                continue
            if reason := stage.why_not():
                self._record(stage, SKIPPED, 0, reason)
                continue
            while True:
                left = end - time.monotonic()
                # A stage that starts afresh each time is better left for the next call than cut.
                if not first and left < stage.seconds / (4 if stage.resumes else 1):
                    print(f"{stage.name}: too little time is left; run again", file=sys.stderr)
                    return
                first = False
                self._run_stage(stage, min(stage.seconds, left))
                if named or self.outcome(stage) in DONE:
                    break

    def _run_stage(self, stage, seconds):
        start, outcome, note = time.monotonic(), UNFINISHED, "interrupted"
        print(f"{stage.name}: running for at most {seconds:.0f} s", file=sys.stderr)
        try:
            codes = []
            for step in stage.steps:
                left = start + seconds - time.monotonic()
                found = self._run_step(stage, step, min(left, step.warm_up_seconds or left))
                codes += [] if step.warm_up_seconds else found
            faults = [code for code in codes if code]
            notes = [f"exit status {code}" for code in faults]
            if None in codes:
                cut = stage.resumes or seconds < stage.seconds
                outcome = UNFINISHED if cut else OVERRAN
                notes.append(f"stopped after {seconds:.0f} s")
            else:
                outcome = FAILED if faults else PASSED
            note = ", ".join(notes)
        finally:
            self._record(stage, outcome, time.monotonic() - start, note)

    def _run_step(self, stage, step, seconds):
        """Each command's exit status, or None for one that ran out of time."""
        if seconds <= 0:
            return [None]
        log, processes = self.folder / f"{stage.name}.log", []
        environment = os.environ | {"PYTHONUNBUFFERED": "1"} | (step.environment or {})
        result = (self.folder / step.output).open("w") if step.output else log.open("a")
        with log.open("a") as errors, result:
            streams = {"stdin": subprocess.DEVNULL, "stdout": result, "stderr": errors}
            try:
                for command in step.commands:
                    print("$", *command, file=errors, flush=True)
                    processes.append(
                        subprocess.Popen(command, env=environment, process_group=0, **streams)
                    )
                return _wait(processes, seconds)
            finally:
                _signal([x for x in processes if x.poll() is None], stage.stop)
                try:
                    _wait(processes, self.grace)
                finally:
                    _signal(processes, signal.SIGKILL)  # a worker left behind would hold the GPU
                    _wait(processes, self.grace)

    def _record(self, stage, outcome, seconds, note):
        self.records[stage.name] = {"outcome": outcome, "seconds": round(seconds), "note": note}
        partial = self._file.with_suffix(".partial")
        partial.write_text(json.dumps(self.records, indent=1))
        partial.replace(self._file)
        print(f"{stage.name}: {outcome}", *[f"({note})"] * bool(note), file=sys.stderr)
        self.saved(self.records)


def _wait(processes, seconds):
    end = time.monotonic() + seconds
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(end - time.monotonic(), 0))
    return [process.poll() for process in processes]


def _signal(processes, number):
    """To each command, and to all that it started."""
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)
