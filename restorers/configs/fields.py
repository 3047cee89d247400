"""The kinds of value that configs hold, and a section that knows its keys."""

import os
import re
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from attnzoo.suggest import unknown

Source = str | os.PathLike[str]
Names = str | Sequence[str] | None

PAIR_MARK = "::"  # between a folder of inputs and that of their ground truth


def listed(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple | range) else [value]


def comma_separated(value: Any) -> Any:
    """`15,25` on a command line is two items."""
    return [
        part
        for item in listed(value)
        for part in (item.replace(",", " ").split() if isinstance(item, str) else [item])
    ]


def as_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_paths(value: Any) -> Any:
    return [as_path(item) for item in listed(value)]


def _check_label(label: str) -> str:
    if not re.fullmatch(r"\w[\w+=,.() -]{0,79}(?<![. ])", label):
        raise ValueError(
            f"the label {label!r} can't name a folder: use letters, digits, spaces and _+=,.()-"
        )
    return label


Label = Annotated[str, AfterValidator(_check_label)]
Sources = Annotated[list[str], BeforeValidator(as_paths)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def known_keys(cls) -> list[str]:
        return list(cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            known = cls.known_keys()
            for key, value in values.items():
                if key not in known:
                    raise unknown("key", str(key), known)
                field = cls.model_fields.get(key)
                if field and field.annotation in (int, float) and isinstance(value, bool):
                    raise ValueError(f"{key}: expected a number, not {value}")
        return values
