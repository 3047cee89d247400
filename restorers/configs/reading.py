"""From a YAML file, a recipe's name or a mapping, plus overrides, to a checked config."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from attnzoo.suggest import unknown

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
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
        return "custom", dict(source)
    path = Path(source).expanduser()
    if not path.is_file() and str(source) in RECIPES:
        path = RECIPES[str(source)]
    elif not path.exists():
        if path.suffix or len(path.parts) > 1:
            raise ValueError(f"no such config file: {source}")
        raise unknown("recipe", str(source), list(RECIPES))
    values = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold `key: value` lines")
    for key in ("data", "test_data", "val_data", "init", "rows", "model"):
        if key in values:
            values[key] = _beside(path.parent, values[key], any_path=key not in ("rows", "model"))
    return path.stem, values


def _beside(folder: Path, value: Any, any_path: bool) -> Any:
    """Point data folders, weights and block files that exist beside the config file at it."""
    if isinstance(value, dict):
        return {key: _beside(folder, item, any_path) for key, item in value.items()}
    if isinstance(value, list):
        return [_beside(folder, item, any_path) for item in value]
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


def checked(schema: type[Config], values: Mapping[str, Any]) -> Config:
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
        raise ValueError(f"config{f' key {key}' if key else ''}: {problem}") from None
