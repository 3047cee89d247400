"""A study's rows: their labels, their sweeps, and the keys that each sets for itself."""

import math
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

from attnzoo.suggest import unknown
from restorers.configs.reading import overridden
from restorers.training.config import Training

MOST_COMBINATIONS = 256

Settings = dict[str, Any]
"""Config keys, which may be dotted as `model.dim` is."""


def labelled(blocks: Any) -> Any:
    """A list as rows named after their blocks; `my_file.py:MyBlock` is labelled `MyBlock`."""
    if not isinstance(blocks, list | tuple):
        return blocks
    rows: dict[str, str] = {}
    for block in blocks:
        if not isinstance(block, str) or "=" in block.rpartition(":")[2]:
            raise ValueError(
                "a row with options needs a label: use --row LABEL=BLOCK:OPTION=VALUE, "
                "or write `rows` as `label: {name: BLOCK, OPTION: VALUE}`"
            )
        label = block.rpartition(":")[2]
        if label in rows:
            raise ValueError(f"two rows would be labelled {label!r}: use --row LABEL={block}")
        rows[label] = block
    return rows


def swept(rows: Any) -> Any:
    """A row with `sweep` becomes one for each combination, labelled as `sliding window_size=7`."""
    if not isinstance(rows, Mapping):
        return rows
    found = {}
    for label, row in rows.items():
        if not (isinstance(row, Mapping) and "sweep" in row):
            variants = [(label, row)]
        else:
            rest = {key: value for key, value in row.items() if key != "sweep"}
            variants = [
                (f"{label} {described(each)}", overridden(rest, each))
                for each in combinations(row["sweep"], f"the sweep of {label}")
            ]
        for name, variant in variants:
            if name in found:
                raise ValueError(f"two rows would be labelled {name!r}")
            found[name] = variant
    return found


def combinations(choices: Any, what: str) -> list[Settings]:
    lists = choices.values() if isinstance(choices, Mapping) else ()
    if not (lists and all(isinstance(each, list | tuple) and each for each in lists)):
        raise ValueError(f"{what} must give a list for each key, as in {{key: [1, 2]}}")
    if (count := math.prod(map(len, lists))) > MOST_COMBINATIONS:
        raise ValueError(f"{what} has {count:,} combinations, but the limit is {MOST_COMBINATIONS}")
    return [dict(zip(map(str, choices), values, strict=True)) for values in product(*lists)]


def described(settings: Settings) -> str:
    """In characters that a label may have."""

    def text(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"({','.join(map(text, value))})"
        return str(value).lower() if isinstance(value, bool) else str(value)

    short = {key.removeprefix("set.").removeprefix("model."): x for key, x in settings.items()}
    return ", ".join(f"{key}={text(value)}" for key, value in short.items())


def block_of(label: str, row: Any) -> Any:
    """The row's `attention`. Its `name` may list several blocks, so that a hybrid can `set`."""
    if not isinstance(row, Mapping):
        return row or label
    block = {key: value for key, value in row.items() if key != "set"} or {"name": label}
    if not isinstance(block.get("name"), list | tuple):
        return block
    if len(block) > 1:
        raise ValueError(f"{label} lists several blocks, so each takes its options in that list")
    return block["name"]


def settings_of(label: str, row: Any) -> Settings:
    given = row.get("set", {}) if isinstance(row, Mapping) else {}
    if not isinstance(given, Mapping):
        raise ValueError(f"{label}: `set` takes keys and values, as in {{lr: 1e-3}}")
    settings = {str(key): value for key, value in given.items()}
    if isinstance(model := settings.get("model"), Mapping):
        del settings["model"]
        settings |= {f"model.{key}": value for key, value in model.items()}
    check_settable(settings, f"`set` in {label}")
    return settings


def check_settable(keys: Iterable[str], where: str) -> None:
    """Rows share their task and images, or their scores would not compare."""
    for key in keys:
        if key in ("model.attention", "model.scale", "model.in_channels"):
            raise ValueError(f"{where} can't change {key}")
        if key not in Training.model_fields and not key.startswith("model."):
            raise ValueError(
                f"{where}: {unknown('key', key, [*Training.model_fields, 'model.dim'])}"
            )
