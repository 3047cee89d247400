"""A compiled kernel variant serves only once it has passed a check on this machine."""

import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import torch

from ..devices import is_out_of_memory, synchronize
from .registry import BACKENDS, why_unavailable
from .settings import backends_for, use_backend
from .store import Store, digest
from .trial import Trial, Verdict
from .variants import Variant, mapped, without_sizes

CRASHED = "ended the process that was checking it"
_ADVICE = "`attnzoo doctor --check` checks the kernels again, and writes a bug report"

time_every_kernel = False
"""Set by `doctor --check`, in a process of its own."""

store_for = cache(Store)
_verdicts: dict[Variant, Verdict | str] = {}
_warned: set[str] = set()


class KernelWarning(RuntimeWarning):
    """One of our kernels failed on this machine, so a slower path gives its results."""


def refusal(backend: str, reason: str) -> RuntimeError:
    return RuntimeError(f"the {backend} backend can't run this call: {reason}")


def why_rejected(variant: Variant, forced: bool) -> str | None:
    """None if the kernel may serve. If it is `forced` and faulty, this raises."""
    verdict = _verdicts.get(variant) or _stored_or_checked(variant)
    if isinstance(verdict, str):
        if forced:
            raise refusal(variant.backend, verdict)
        return verdict
    if verdict.fault is None:
        return "torch's own kernel is faster here" if verdict.slower and not forced else None
    reason = f"its kernel {verdict.kernel} {verdict.fault}"
    if forced:
        raise refusal(variant.backend, reason)
    if variant.backend not in _warned:  # one fault in shared code fails many kernels
        _warned.add(variant.backend)
        message = f"attnzoo is not using part of its {variant.backend} backend: {reason}"
        warnings.warn(f"{message}. Results are unaffected. {_ADVICE}", KernelWarning, stacklevel=2)
    return reason


def reject(variant: Variant, error: Exception, forced: bool) -> None:
    """For a kernel that raised after it had passed. That may not last, so it isn't stored."""
    _verdicts[variant] = Verdict(str(variant), _raised(error))
    why_rejected(variant, forced)


def _stored_or_checked(variant: Variant) -> Verdict | str:
    """The verdict, or why there can be none."""
    store, checks = store_for(variant.backend, variant.device), BACKENDS[variant.backend].checks
    compiled = variant if checks and checks.compiles_sizes else mapped(without_sizes, variant)
    key = digest(repr(compiled._replace(device=torch.device(variant.device.type))))
    verdict: Verdict | str | None = store.get(key)
    if verdict is None:
        if _capturing(variant.device):
            return "its kernel is unchecked, and can't be checked while a CUDA graph is captured"
        synchronize(variant.device)  # an earlier fault on the device is not this kernel's
        with _not_a_crash_if_stopped(store):
            verdict = _in_new_thread(partial(_check, variant, store, key))
    _verdicts[variant] = verdict
    return verdict


def _in_new_thread(call: Callable[[], Verdict | str]) -> Verdict | str:
    """It has none of the caller's modes, autocast, hooks, stream or profiler."""
    outcome: Future[Verdict | str] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run).start()  # an executor refuses once the main thread has ended
    except RuntimeError as error:  # as any thread does then, before Python 3.12.3
        return f"its kernel can't be checked: {error}"
    return outcome.result()


@contextmanager
def _not_a_crash_if_stopped(store: Store) -> Iterator[None]:
    """A scheduler or a closed terminal may end the process during a check, and it still does."""

    def stop(number: int, _: object) -> None:
        store.end()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    names = ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    fatal = [x for x in signal.Signals if x.name in names and signal.getsignal(x) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _check(variant: Variant, store: Store, key: str) -> Verdict | str:
    device = torch.cuda.device(variant.device) if variant.device.type == "cuda" else nullcontext()
    with store.locked(), use_backend("portable"), device:
        if verdict := store.get(key):
            return verdict
        # Kernels share code, so after one crash no other is risked in a user's process.
        if attempt := store.fatal_attempt():
            return Verdict(attempt[1], f"{CRASHED}, so no new kernel is tried")
        try:
            trial = Trial(variant)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return f"its kernel can't be checked, since the portable path {_raised(error)}"
        store.begin(key, str(variant))
        try:
            verdict = trial.verdict(time_every_kernel)
        except Exception as error:
            if is_out_of_memory(error):
                store.end()
                raise
            synchronize(variant.device)  # after a bad address it raises, and the attempt stays
            verdict = Verdict(str(variant), _raised(error), final=False)
        store.put(key, verdict)
        store.end()
        return verdict


def _capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _raised(error: Exception) -> str:
    # Numba's message begins with the cause, and Triton's ends with it.
    text = " ".join(str(error).split())
    text = text if len(text) < 300 else f"{text[:180]} … {text[-120:]}"
    return f"raised {type(error).__name__}: {text}"


def _stores(device: torch.device) -> dict[str, Store]:
    available = [name for name in backends_for(device) if why_unavailable(name, device) is None]
    return {name: store_for(name, device) for name in available if BACKENDS[name].checks}


def stored_verdicts(device: torch.device) -> dict[str, list[Verdict]]:
    """For each of the device's backends, all that its checks have found, a crash included."""
    found = {}
    for name, store in _stores(device).items():
        with store.locked():
            attempt = store.fatal_attempt()
        found[name] = [*([Verdict(attempt[1], CRASHED)] if attempt else []), *store.verdicts()]
    return found


def forget_verdicts(device: torch.device) -> None:
    """So that the next process checks every kernel again."""
    for store in _stores(device).values():
        with store.locked():
            store.remove("*.json")
            store.remove("*.attempt")


def confine_crash(device: torch.device) -> bool:
    """Holds a crash against its own kernel alone, so that checks go on. False if there was none."""
    for store in _stores(device).values():
        with store.locked():
            if attempt := store.fatal_attempt():
                store.put(attempt[0], Verdict(attempt[1], CRASHED))
                store.remove("*.attempt")
                return True
    return False
