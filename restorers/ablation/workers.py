"""A process for each core: small runs gain far more from that than from a second thread.

Not `multiprocessing`, which would run the user's script again, and could not ask a run to save.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, BinaryIO, cast

import psutil
import torch
from rich.progress import Progress, TaskID

from attnzoo.dispatch import forced_backend
from restorers.ablation.config import AblationConfig
from restorers.ablation.jobs import Failure, Job, JobRunner, Outcome
from restorers.devices import free_memory, peak_memory
from restorers.terminal import quiet
from restorers.training import generators
from restorers.training.data_module import DataModule, read_data
from restorers.training.process_group import ProcessGroup
from restorers.training.run import Run
from restorers.training.signals import deferred_signals
from restorers.training.step import as_float
from restorers.user_blocks import is_reference, source_digests, with_blocks_loaded

_LEAST_STEPS = 100  # a shorter run ends before another process has imported torch
_CPU = torch.device("cpu")


def worker_count(study: AblationConfig, runs: Sequence[Run], data: DataModule) -> int:
    """How many processes these runs should get on a CPU. With 1, they stay in this one."""
    rows = {run.label: run for run in runs}
    in_files = all(
        len(run.user_blocks) <= len(set(filter(is_reference, study.block_names(label))))
        for label, run in rows.items()
    )
    if study.init or forced_backend() or not in_files:  # these exist in this process alone
        return 1
    if study.processes:
        return min(study.processes, len(runs))
    wanted = min(torch.get_num_threads(), sum(run.config.steps >= _LEAST_STEPS for run in runs))
    if wanted < 2:
        return 1
    work = max(_peak_bytes(run, data) for run in rows.values())
    return max(1, min(wanted, free_memory() // (psutil.Process().memory_info().rss + 2 * work)))


def _peak_bytes(run: Run, data: DataModule) -> int:
    """Of a step or of the largest test image, scaled up from one patch."""
    patch = as_float(data.for_run(run.config).batch(0, 0, slice(1))[0])
    with generators.forked(_CPU), suppress(Exception):  # a fault shows when the row trains
        net, pixels = run.build(), patch[0, 0].numel()
        with torch.no_grad():
            inference = peak_memory(lambda: net.eval()(patch), _CPU)
        step = peak_memory(lambda: net.train()(patch).sum().backward(), _CPU)
        batch = max(x.batch_size * x.patch_size**2 for x in run.config.all_stages)
        held_out = (x for sets in (data.test, data.validation) for x in sets.values())
        examples = (case.example for cases in held_out for case in cases if case.example)
        image = max(x.input_size[0] * x.input_size[1] for x in examples)
        return max(step * batch // run.config.accumulate, inference * image) // pixels
    return 0


class Workers:
    """They start when first given a job, and stop when `close` is called or this process dies."""

    def __init__(self, study: AblationConfig, count: int) -> None:
        self._study, self._count = study, count
        self._processes: list[subprocess.Popen[bytes]] = []
        self._messages: SimpleQueue[tuple[subprocess.Popen[bytes], Any]] = SimpleQueue()

    def finish(self, jobs: Iterator[Job], bars: Progress) -> Iterator[tuple[Job, Outcome]]:
        """In the order that they end. A job is taken only once a process is free for it."""
        busy: dict[subprocess.Popen[bytes], tuple[Job, TaskID]] = {}
        with deferred_signals() as signals:
            try:
                while not signals:
                    while len(busy) < self._count and (job := next(jobs, None)):
                        idle = (x for x in self._processes if x not in busy and x.poll() is None)
                        process = next(idle, None) or self._start()
                        _send(process.stdin, job)
                        busy[process] = job, bars.add_task(str(job.run), total=None)
                    if not busy:
                        return
                    try:
                        process, message = self._messages.get(timeout=0.2)
                    except Empty:
                        continue
                    if isinstance(message, BaseException):
                        raise message
                    if process in busy and isinstance(message, dict):
                        bars.update(busy[process][1], **message)
                    elif process in busy and not signals:
                        job, bar = busy.pop(process)
                        bars.remove_task(bar)
                        yield job, message
            finally:
                if busy:
                    self.close()

    def close(self) -> None:
        """Waits while each saves its run."""
        for process in self._processes:
            with suppress(OSError):
                cast(BinaryIO, process.stdin).close()
        while self._processes:
            self._processes.pop().wait()

    def _start(self) -> "subprocess.Popen[bytes]":
        threads = str(max(1, torch.get_num_threads() // self._count))
        settings = {"OMP_NUM_THREADS": threads, "PYTHONPATH": os.pathsep.join(sys.path)}
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | settings | {"MKL_NUM_THREADS": threads},
        )
        self._processes.append(process)

        def listen() -> None:
            with cast(BinaryIO, process.stdout) as stream:
                for message in _received(stream):
                    self._messages.put((process, message))
            self._messages.put((process, Failure(f"its process ended with {process.wait()}")))

        threading.Thread(target=listen, daemon=True).start()
        _send(process.stdin, self._study)
        return process


# Ctrl-C is for the parent to act on. Standard input and output are set aside before any import,
# since a user's block may print, and on Windows a library can't load while a thread reads them.
_START = f"""
import os, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
from restorers.cli.process import keep_freed_memory
from {__name__} import serve
keep_freed_memory()
serve(*pipes)
"""


def serve(incoming: BinaryIO, outgoing: BinaryIO) -> None:
    """A worker's life. It is sent the study and then jobs, and answers each job."""
    messages: SimpleQueue[Any] = SimpleQueue()
    bars, lock = Progress(disable=True), threading.Lock()

    def listen() -> None:
        for message in _received(incoming):
            messages.put(message)
        signal.raise_signal(signal.SIGTERM)  # which a run takes as the sign to save and stop

    def send(message: Any) -> None:
        with lock:
            _send(outgoing, message)

    def report() -> None:
        while True:
            time.sleep(0.5)
            for task in bars.tasks[-1:]:
                send({key: getattr(task, key) for key in ("description", "total", "completed")})

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for target in (listen, report):
        threading.Thread(target=target, daemon=True).start()
    study, runner = messages.get(), None
    while job := messages.get():
        try:
            with quiet():  # the parent has said it all
                runner = runner or _runner(study, job.run)
            edited = source_digests(job.run.model_config) != job.run.user_blocks
            send(Failure("its code was edited as the study began") if edited else runner(job, bars))
        except (OSError, ValueError) as error:
            send(error)


def _runner(study: AblationConfig, run: Run) -> JobRunner:
    for label in study.rows:
        with_blocks_loaded(study.block(label))
    return JobRunner(study, read_data(study, run.scale, run.in_channels), ProcessGroup(_CPU))


def _send(stream: Any, message: Any) -> None:
    with suppress(OSError):  # the other end has gone, which its listener reports
        stream.write(pickle.dumps(message))
        stream.flush()


def _received(stream: BinaryIO) -> Iterable[Any]:
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(stream)
