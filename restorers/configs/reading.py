"""From a YAML file, a recipe's name or a mapping, plus overrides, to a checked config."""

import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from attnzoo.suggest import unknown
from restorers.configs.fields import PAIR_MARK, Source, as_paths
from restorers.configs.options import with_options
from restorers.configs.parsing import MOST_FILES, MOST_LEVELS, TOO_DEEP, Allowance, parse_yaml

ConfigSource = Source | Mapping[str, Any]
Config = TypeVar("Config", bound=BaseModel)

RECIPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def read_values(source: ConfigSource) -> tuple[str, dict[str, Any]]:
    """The config's name, which is its default folder under `runs/`, and its unchecked keys."""
    if isinstance(source, Mapping):
        return "custom", _extended(dict(source), Path(), (), Allowance())
    path = _config_file(source, Path())
    return path.stem, _read_file(path, (), Allowance())


def _config_file(source: Source, folder: Path) -> Path:
    path = folder / os.path.expanduser(source)
    if not os.path.isfile(path) and str(source) in RECIPES:
        return RECIPES[str(source)]
    if os.path.exists(path):
        return path
    if path.suffix or len(Path(source).parts) > 1:
        raise ValueError(f"no such config file: {path}")
    raise unknown("recipe", str(source), list(RECIPES))


def _read_file(path: Path, readers: tuple[Path, ...], allowance: Allowance) -> dict[str, Any]:
    if path.resolve() in readers:
        raise ValueError(f"{path} extends itself")
    allowance.files -= 1
    if allowance.files < 0:
        raise ValueError(f"{path}: a config is made of at most {MOST_FILES} files")
    with path.open("rb") as file:
        values = parse_yaml(file.read(allowance.bytes + 1), str(path), allowance, key=None)
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold `key: value` lines")
    if isinstance(values.get("init"), str):
        values["init"] = _weights_beside(path.parent, values["init"])
    for key in ("data", "test_data", "val_data", "rows", "model"):
        if key in values:
            values[key] = _beside(path.parent, values[key], any_path=key not in ("rows", "model"))
    return _extended(values, path.parent, (*readers, path.resolve()), allowance)


def _extended(
    values: dict[str, Any], folder: Path, readers: tuple[Path, ...], allowance: Allowance
) -> dict[str, Any]:
    """The keys of each config in `extends`, in turn, and then its own."""
    merged: dict[str, Any] = {}
    for base in as_paths(values.pop("extends", None)):
        if not isinstance(base, str):
            raise ValueError(f"config key extends: expected a recipe or a file, not {base!r}")
        merged = _merged(merged, _read_file(_config_file(base, folder), readers, allowance))
    return _merged(merged, values)


def _merged(base: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """A `model` that names its preset replaces the one before it, and any other adds to it."""
    model = values.get("model")
    if "model" in base and isinstance(model, Mapping) and "preset" not in model:
        return base | values | overridden({"model": base["model"]}, {"model": model})
    return base | values


def _weights_beside(folder: Path, init: str) -> str:
    there = os.path.exists(folder / init) or os.path.exists(folder / with_options(init)[0])
    return str(folder / init) if init and there else init


def _beside(folder: Path, value: Any, any_path: bool) -> Any:
    """Point data folders and block files that exist beside the config file at it."""
    if isinstance(value, dict):
        return {key: _beside(folder, item, any_path) for key, item in value.items()}
    if isinstance(value, list):
        return [_beside(folder, item, any_path) for item in value]
    if isinstance(value, str) and any_path and PAIR_MARK in value:
        return PAIR_MARK.join(_beside(folder, value.split(PAIR_MARK), any_path))
    if isinstance(value, str) and value and (any_path or ".py:" in value):
        file = value if any_path else value.rpartition(":")[0]
        if os.path.exists(folder / file):
            return str(folder / value)
    return value


def overridden(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A dotted key such as `model.dim` reaches inside; a mapping for `model` is merged."""
    result = dict(values)
    for key, value in overrides.items():
        if key.count(".") >= MOST_LEVELS:
            raise ValueError(f"can't set {reprlib.repr(key)}: {TOO_DEEP}")
        there = (name for name in map(str, result) if f"{key}.".startswith(f"{name}."))
        head = max(there, key=len, default=key.partition(".")[0])  # a row may be called 1.10
        rest = key[len(head) + 1 :]
        if rest or (head == "model" and isinstance(value, Mapping)):
            inner = result.get(head) or {}
            if isinstance(inner, str):  # the short form of a model or a block
                inner = {"preset" if head == "model" else "name": inner}
            if not isinstance(inner, Mapping):
                raise ValueError(f"can't set {key}: {head} has no keys")
            value = overridden(inner, {rest: value} if rest else value)
        result[head] = value
    return result


def checked(
    schema: type[Config], values: Mapping[str, Any], flags: Mapping[str, str] | None = None
) -> Config:
    """`flags` has the option behind each key, for values that came from no config."""
    try:
        return schema.model_validate(dict(values))
    except ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(str(part) for part in error["loc"] if part != "[key]")
        if error["type"] == "value_error":
            problem = str(error["ctx"]["error"])
        elif error["type"] == "missing":
            problem = "this key is required"
        else:
            problem = f"{error['msg'].lower()} (got {reprlib.repr(error['input'])})"
        if flags is not None:
            flag = flags.get(key.partition(".")[0])
            raise ValueError(f"{flag}: {problem}" if flag else problem) from None
        raise ValueError(f"config{f' key {key}' if key else ''}: {problem}") from None
