"""Options after the name of a block or a file: `window:shift=0`, `hat.pth:img_range=1,mean=0.5`."""

import os
import re
from typing import Any

from restorers.configs.fields import Source
from restorers.configs.parsing import parse_yaml


def with_options(text: str) -> tuple[str, dict[str, Any]]:
    """The name, which may hold colons as `my_file.py:MyBlock` does, and the values read as YAML."""
    name, *rest = re.split(r":(?=\w+=)", text, maxsplit=1)
    options: dict[str, Any] = {}
    for assignment in re.split(r"[,:]\s*(?=\w+=)", rest[0]) if rest else ():
        key, _, value = assignment.partition("=")
        if key in options:
            raise ValueError(f"{key} is given twice in {text!r}")
        options[key] = parse_yaml(value.strip(), f"the value of {key}")
    return name, options


def file_with_options(source: Source) -> tuple[str, dict[str, Any]]:
    """The same, unless the whole is a file's name."""
    text = os.fspath(source)
    return (text, {}) if os.path.exists(os.path.expanduser(text)) else with_options(text)
