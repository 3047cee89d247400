"""Verdicts on disk: a folder for each backend, device, driver, set of libraries and source."""

import hashlib
import json
import platform
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

from ..folders import cache_root
from .registry import BACKENDS
from .trial import Verdict

PATIENCE = 600  # seconds; no check takes this long


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


@cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class Store:
    """A folder that can't be written only means that the next process checks again."""

    def __init__(self, backend: str, device: torch.device) -> None:
        checks = BACKENDS[backend].checks
        assert checks is not None
        machine = f"{checks.environment(device)} {torch.__version__} {_source_digest()}"
        self.folder = cache_root() / "kernels" / f"{backend}-{digest(machine)}"
        self._attempt = self.folder / f"{digest(platform.node())}.attempt"
        self._known: dict[str, Verdict] = {}
        self._attempting = False

    def _read(self, key: str) -> Verdict | None:
        with suppress(OSError, ValueError, TypeError):  # none yet, or half of one
            return Verdict(**json.loads((self.folder / f"{key}.json").read_bytes()))
        return None

    def get(self, key: str) -> Verdict | None:
        """This process's verdict, or an earlier one that is final."""
        if key not in self._known and (stored := self._read(key)) and stored.final:
            self._known[key] = stored
        return self._known.get(key)

    def put(self, key: str, verdict: Verdict) -> None:
        self._known[key] = verdict
        with suppress(OSError):
            (self.folder / f"{key}.json").write_text(json.dumps(verdict._asdict()))

    def verdicts(self) -> list[Verdict]:
        keys = {*self._known, *(file.stem for file in self.folder.glob("*.json"))}
        found = (self._known.get(key) or self._read(key) for key in keys)
        return sorted(filter(None, found), key=lambda verdict: verdict.kernel)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Processes take turns, so they agree on each verdict and time a device that is idle."""
        from filelock import FileLock

        with ExitStack() as held:
            with suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(self.folder / "lock", timeout=PATIENCE))
            yield

    def begin(self, key: str, kernel: str) -> None:
        """Records an attempt, which stays if the process dies before `end`."""
        with suppress(OSError):
            self._attempt.write_text(f"{key} {kernel}", "utf-8")
        self._attempting = True

    def end(self) -> None:
        if self._attempting:  # or the record is another process's
            self._attempting = False
            with suppress(OSError):
                self._attempt.unlink()

    def fatal_attempt(self) -> tuple[str, str] | None:
        """The key and kernel of a check that never ended. Hold the lock, or it may be running."""
        for file in self.folder.glob("*.attempt"):
            with suppress(OSError, ValueError):
                # On a network file system, the lock may not reach another machine.
                if file == self._attempt or time.time() - file.stat().st_mtime > PATIENCE:
                    key, kernel = file.read_text("utf-8").split(" ", 1)
                    return key, kernel
        return None

    def remove(self, pattern: str) -> None:
        self._known.clear()
        for file in self.folder.glob(pattern):
            file.unlink(missing_ok=True)
