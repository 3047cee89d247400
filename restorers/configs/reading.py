"""From a YAML file, a recipe's name or a mapping, plus overrides, to a checked config."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from attnzoo.suggest import unknown
from restorers.configs.fields import PAIR_MARK, Source, as_paths

ConfigSource = Source | Mapping[str, Any]
Config = TypeVar("Config", bound=BaseModel)

RECIPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


class _Loader(yaml.SafeLoader):
    """Reads `2e-4` as a number, as YAML 1.2 does, and refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"the key {key.value!r} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{origin}{line}: {error.problem}") from error
    except yaml.YAMLError as error:
        raise ValueError(f"{origin} is not text in UTF-8 or UTF-16") from error


def read_values(source: ConfigSource) -> tuple[str, dict[str, Any]]:
    """The config's name, which is its default folder under `runs/`, and its unchecked keys."""
    if isinstance(source, Mapping):
        return "custom", _extended(dict(source), Path(), ())
    path = _config_file(source, Path())
    return path.stem, _read_file(path)


def _config_file(source: Source, folder: Path) -> Path:
    path = folder / Path(source).expanduser()
    if not path.is_file() and str(source) in RECIPES:
        return RECIPES[str(source)]
    if path.exists():
        return path
    if path.suffix or len(Path(source).parts) > 1:
        raise ValueError(f"no such config file: {path}")
    raise unknown("recipe", str(source), list(RECIPES))


def _read_file(path: Path, readers: tuple[Path, ...] = ()) -> dict[str, Any]:
    if path.resolve() in readers:
        raise ValueError(f"{path} extends itself")
    values = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold `key: value` lines")
    for key in ("data", "test_data", "val_data", "init", "rows", "model"):
        if key in values:
            values[key] = _beside(path.parent, values[key], any_path=key not in ("rows", "model"))
    return _extended(values, path.parent, (*readers, path.resolve()))


def _extended(values: dict[str, Any], folder: Path, readers: tuple[Path, ...]) -> dict[str, Any]:
    """The keys of each config in `extends`, in turn, and then its own."""
    merged: dict[str, Any] = {}
    for base in as_paths(values.pop("extends", None)):
        if not isinstance(base, str):
            raise ValueError(f"config key extends: expected a recipe or a file, not {base!r}")
        merged = _merged(merged, _read_file(_config_file(base, folder), readers))
    return _merged(merged, values)


def _merged(base: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """A `model` that names its preset replaces the one before it, and any other adds to it."""
    model = values.get("model")
    if "model" in base and isinstance(model, Mapping) and "preset" not in model:
        return base | values | overridden({"model": base["model"]}, {"model": model})
    return base | values


def _beside(folder: Path, value: Any, any_path: bool) -> Any:
    """Point data folders, weights and block files that exist beside the config file at it."""
    if isinstance(value, dict):
        return {key: _beside(folder, item, any_path) for key, item in value.items()}
    if isinstance(value, list):
        return [_beside(folder, item, any_path) for item in value]
    if isinstance(value, str) and any_path and PAIR_MARK in value:
        return PAIR_MARK.join(_beside(folder, value.split(PAIR_MARK), any_path))
    if isinstance(value, str) and value and (any_path or ".py:" in value):
        file = value if any_path else value.rpartition(":")[0]
        if (folder / file).exists():
            return str(folder / value)
    return value


def overridden(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A dotted key such as `model.dim` reaches inside; a mapping for `model` is merged."""
    result = dict(values)
    for key, value in overrides.items():
        head, _, rest = key.partition(".")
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
            problem = f"{error['msg'].lower()} (got {error['input']!r})"
        if flags is not None:
            flag = flags.get(key.partition(".")[0])
            raise ValueError(f"{flag}: {problem}" if flag else problem) from None
        raise ValueError(f"config{f' key {key}' if key else ''}: {problem}") from None
