"""The result cache: measurements kept beside the weights.

An ablation that grows then measures only what is new.
"""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from restorers.devices import versions
from restorers.files import write_atomically

FORMAT = 3
"""Raise it when a score, a diagnostic or a crop would come out otherwise than before."""

MEASURED = "measured"


class ResultCache:
    """One file for each measurement of a model, named by a hash of all that it depends on."""

    def __init__(self, folder: Path, model: str) -> None:
        self._folder, self._model = folder / MEASURED, model

    def get_or_compute(
        self, kind: str, inputs: Any, measure: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        """The kept result, or else a new one. One with `tiled` images depends on free memory."""
        key = json.dumps([FORMAT, versions(), self._model, inputs], sort_keys=True)
        file = self._folder / f"{kind}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
        with suppress(FileNotFoundError, ValueError):
            return json.loads(file.read_bytes())
        result = measure()
        if not result.get("tiled"):
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(file, json.dumps(result))
        return result
