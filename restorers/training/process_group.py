"""The processes that `torchrun` started, or this one alone."""

import atexit
import errno
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from restorers.devices import Device, pick_device

Item = TypeVar("Item")
Result = TypeVar("Result")

# A process that dies closes its sockets, which ends every wait at once. These limits are for a
# machine that hangs: within a step, and while another process may be training a whole run.
_STEP_TIMEOUT, _WORK_TIMEOUT = timedelta(minutes=30), timedelta(days=21)


def is_distributed() -> bool:
    """Whether this is one of several processes under `torchrun`."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ


def is_main_process() -> bool:
    """Whether this is the process that writes files and prints results."""
    return not is_distributed() or int(os.environ["RANK"]) == 0


class _Link:
    """Made once in a process: a second one would find the first one's addresses in the store."""

    def __init__(self, backend: str) -> None:
        if not dist.is_initialized():
            dist.init_process_group(backend, timeout=_STEP_TIMEOUT)
            atexit.register(_leave)
        self.steps: Any = dist.new_group(backend="gloo", timeout=_STEP_TIMEOUT)
        self.work = cast(Any, dist.new_group(backend="gloo", timeout=_WORK_TIMEOUT))
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        self.store = self.work.get_group_store()
        self.queues = (f"attnzoo/{restarts}/{number}" for number in count())
        atexit.register(self._drop_groups)

    def _drop_groups(self) -> None:
        """Lets their threads end. One that wants the GIL while Python shuts down aborts it."""
        del self.steps, self.work


_connect = cache(_Link)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


class ProcessGroup:
    """Every process makes the same calls in the same order. An error in one is raised in all."""

    def __init__(self, device: torch.device, link: _Link | None = None) -> None:
        self.device, self._link = device, link
        self.rank, self.world_size = (dist.get_rank(), dist.get_world_size()) if link else (0, 1)
        self.is_main = self.rank == 0

    def share(self, total: int) -> slice:
        """This process's part of a batch. The parts differ by at most one sample."""
        return slice(
            total * self.rank // self.world_size, total * (self.rank + 1) // self.world_size
        )

    def all_gather(self, value: Item) -> list[Item]:
        """Each process's value, by rank."""
        values = [value] * self.world_size
        if self._link:
            with _peers_alive():
                dist.all_gather_object(values, value, self._link.work)
        return values

    def all_max(self, *numbers: int) -> list[int]:
        """Each number's maximum over the processes. Quick, and it does not wait for a GPU."""
        if not self._link:
            return list(numbers)
        values = torch.tensor(numbers, device="cpu")
        with _peers_alive():
            dist.all_reduce(values, dist.ReduceOp.MAX, self._link.steps)
        return values.tolist()

    def on_each(self, function: Callable[[], Result]) -> Result:
        """Call `function` in every process, and wait for them all. Results stay where they are."""
        if not self._link:
            return function()
        try:
            result = function()
        except Exception as error:
            self.all_gather(_portable(error))
            raise
        for failure in self.all_gather(None):
            if failure is not None:
                raise failure
        return result

    def on_main(self, function: Callable[[], Result]) -> Result:
        """Call `function` in the main process alone, and return its result everywhere."""
        box: list[Any] = [self.on_each(lambda: function() if self.is_main else None)]
        if self._link:
            with _peers_alive():
                dist.broadcast_object_list(box, 0, self._link.work)
        return box[0]

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """All the results, in order, everywhere. Whichever process is free takes the next item."""
        if not self._link:
            return [function(item) for item in items]
        store, queue, waiting = self._link.store, next(self._link.queues), list(items)

        def work() -> dict[int, Result]:
            done = {}
            while (index := store.add(queue, 1) - 1) < len(waiting):
                try:
                    done[index] = function(waiting[index])
                except Exception:
                    store.add(queue, len(waiting))  # the others finish only what they have begun
                    raise
            return done

        results = {
            i: result for done in self.all_gather(self.on_each(work)) for i, result in done.items()
        }
        return [results[index] for index in range(len(waiting))]


@contextmanager
def join_group(device: Device = None) -> Iterator[ProcessGroup]:
    """Under `torchrun`, a GPU without a number means the process's own."""
    device = pick_device(device)
    if not is_distributed():
        yield ProcessGroup(device)
        return
    on_gpu = device.type == "cuda"
    if on_gpu and device.index is None:
        device = pick_device(f"cuda:{os.environ['LOCAL_RANK']}")
    try:
        yield ProcessGroup(device, _connect("nccl" if on_gpu else "gloo"))
    except BaseException:
        if on_gpu:  # NCCL's shutdown would wait for peers that are waiting for this process
            atexit.unregister(_leave)
        raise


@contextmanager
def _peers_alive() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        message = "another process of this job has stopped; the same command goes on"
        raise ConnectionError(errno.ECONNRESET, message) from error


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"in process {dist.get_rank()}, {type(error).__name__}: {error}")
