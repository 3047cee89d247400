"""Signals that would end a run wait until it has saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from restorers.training.process_group import is_distributed

_WARNINGS = ("SIGHUP", "SIGUSR1", "SIGUSR2")  # of a lost terminal, or of a scheduler's time limit


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collects the signals that arrive in the block, and raises the first when it ends."""
    received: list[int] = []
    handlers = {number: signal.getsignal(number) for number in _stopping_signals()}

    def hold(number: int, _: object) -> None:
        received.append(number)
        # A second Ctrl-C acts at once. Other repeats are no impatience: a scheduler signals every
        # process, and torchrun passes on its own copy.
        if number == signal.SIGINT and not is_distributed():
            signal.signal(number, handlers[signal.SIGINT])

    for number in handlers:
        signal.signal(number, hold)
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
        raise SystemExit(128 + received[0])  # the handler returned, but the run is unfinished


def _stopping_signals() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():
        return []
    # An ignored signal stays ignored, and a program may have its own use for a warning.
    usual = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    warnings = (getattr(signal, name) for name in _WARNINGS if hasattr(signal, name))
    return usual + [number for number in warnings if signal.getsignal(number) == signal.SIG_DFL]
