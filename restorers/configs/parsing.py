"""YAML 1.2 text as plain values, within limits that no honest config comes near."""

import io
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any

MOST_BYTES, MOST_LEVELS, MOST_FILES = 2**17, 20, 32
TOO_DEEP = f"a config nests at most {MOST_LEVELS} levels deep"

# These take names, so `baseline: 1.10` must not become the row 1.1.
_TEXT_KEYS = ("baseline", "label", "extends", "data", "test_data", "val_data")
# A block's options have no declared types, and the text "no" would switch one on.
_SWITCHES = ("yes", "no", "on", "off")
_TAG = "tag:yaml.org,2002:"
_PLAIN_DATA = ("null", "bool", "int", "float", "str", "seq", "map")


@dataclass
class Allowance:
    """What one config has left, which the files that it extends share."""

    bytes: int = MOST_BYTES
    files: int = MOST_FILES

    def spend(self, size: int) -> None:
        self.bytes -= size
        if self.bytes < 0:
            raise ValueError(
                f"a config holds at most {MOST_BYTES // 2**10} KB, with its anchors and the files "
                "that it extends written out"
            )


def parse_yaml(
    text: str | bytes, origin: str, allowance: Allowance | None = None, key: str | None = ""
) -> Any:
    """`key` is the config key that `text` is the value of, or None if it is a whole config."""
    from ruamel.yaml import YAML, composer, error, reader  # most commands read no config

    allowance = allowance or Allowance()
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MOST_LEVELS
    yaml.composer.warn_double_anchors = False
    try:
        allowance.spend(len(text))
        if (root := yaml.compose(text)) is None:
            return None
        return yaml.constructor.construct_document(_Typing(allowance).typed(root, key))
    except composer.MaxDepthExceededError as fault:
        raise ValueError(f"{origin}: {TOO_DEEP}") from fault
    except error.MarkedYAMLError as fault:
        line = f", line {fault.problem_mark.line + 1}" if fault.problem_mark else ""
        raise ValueError(f"{origin}{line}: {fault.problem}") from fault
    except reader.ReaderError as fault:
        raise ValueError(f"{origin} is not text in UTF-8 or UTF-16") from fault
    except ValueError as fault:
        raise ValueError(f"{origin}: {fault}") from fault
    except Exception as fault:  # `!!bool maybe` ends in a KeyError, and `%YAML 1.9` in an assertion
        raise ValueError(f"{origin} is not valid YAML: {fault!r}") from fault


def as_yaml(values: Any) -> str:
    """Text that `parse_yaml` reads as these values."""
    from ruamel.yaml import YAML, representer

    class Representer(representer.SafeRepresenter):
        def represent_scalar(self, *arguments: Any, **options: Any) -> Any:
            node = super().represent_scalar(*arguments, **options)
            node.style = "'" if _is_switch(node) else node.style
            return node

    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.default_flow_style = Representer, False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(values, text)
    return text.getvalue()


class _Typing:
    """Copies the nodes with their final types, and pays for each use of an anchor."""

    def __init__(self, allowance: Allowance) -> None:
        self.allowance = allowance
        self.seen: set[int] = set()

    def typed(self, node: Any, key: str | None, level: int = 1) -> Any:
        if level > MOST_LEVELS:
            raise ValueError(TOO_DEEP)
        node = self._copy(node)
        kind, is_text = node.tag.removeprefix(_TAG), key in _TEXT_KEYS
        if kind in ("timestamp", "value") or (is_text and kind in ("bool", "int", "float")):
            node.tag = f"{_TAG}str"
        elif kind not in _PLAIN_DATA:
            raise _fault(node, f"a config holds plain values, not {node.tag}")
        elif kind == "str" and not is_text and _is_switch(node):
            node.tag = f"{_TAG}bool"
        if node.id == "sequence":
            node.value = [self.typed(item, key, level + 1) for item in node.value]
        elif node.id == "mapping":
            node.value = list(self._entries(node, key is None, level + 1))
        return node

    def _entries(self, mapping: Any, is_config: bool, level: int) -> Iterator[tuple[Any, Any]]:
        names = set()
        for name, value in mapping.value:
            name = self._copy(name)
            if name.id != "scalar":
                raise _fault(name, "a key is a name, not a list or a mapping")
            if name.value in names:  # the library lets this pass beside a merge
                raise _fault(name, f"the key {name.value!r} is given twice")
            names.add(name.value)
            if name.tag != f"{_TAG}merge":
                name.tag = f"{_TAG}str"
            yield name, self.typed(value, name.value if is_config else "", level)

    def _copy(self, node: Any) -> Any:
        if id(node) in self.seen:
            self.allowance.spend(len(node.value) + 2)
        self.seen.add(id(node))
        return copy(node)


def _is_switch(node: Any) -> bool:
    return node.id == "scalar" and not node.style and node.value.lower() in _SWITCHES


def _fault(node: Any, problem: str) -> Exception:
    from ruamel.yaml.error import MarkedYAMLError

    return MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
