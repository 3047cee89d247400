"""Every key of a config, with its default. The defaults are the published protocol's."""

import os
import re
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from attnzoo.suggest import unknown

BICUBIC = "bicubic"


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple | range) else [value]


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _paths(value: Any) -> Any:
    items = [] if value is None else _listed(value)
    return [_path(item) for item in items]


def _check_label(label: str) -> str:
    if not re.fullmatch(r"\w[\w+=,.() -]{0,79}(?<![. ])", label):
        raise ValueError(
            f"the label {label!r} can't name a folder: use letters, digits, spaces and _+=,.()-"
        )
    return label


Label = Annotated[str, AfterValidator(_check_label)]
Sources = Annotated[list[str], BeforeValidator(_paths)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            for key, value in values.items():
                if key not in cls.model_fields:
                    raise unknown("key", str(key), list(cls.model_fields))
                if isinstance(value, bool) and cls.model_fields[key].annotation in (int, float):
                    raise ValueError(f"{key}: expected a number, not {value}")
        return values


class Stage(_Section):
    """From step `start` on, training uses these sizes."""

    start: int = Field(ge=0)
    patch_size: PositiveInt
    batch_size: PositiveInt


class Training(_Section):
    """What decides the weights, with the model, the images and the seed."""

    steps: PositiveInt
    patch_size: PositiveInt = 64
    batch_size: PositiveInt = 32
    stages: list[Stage] = []
    lr: Positive = 2e-4
    min_lr: float = Field(0.0, ge=0)
    warmup_steps: int = Field(0, ge=0)
    betas: tuple[Fraction, Fraction] = (0.9, 0.99)
    weight_decay: float = Field(0.0, ge=0)
    clip_norm: Positive | None = None
    ema: Fraction = 0.999

    @field_validator("stages")
    @classmethod
    def _stages_rise(cls, stages: list[Stage]) -> list[Stage]:
        starts = [0, *(stage.start for stage in stages)]
        if starts != sorted(set(starts)):
            raise ValueError("each stage must start after step 0 and after the one before it")
        return stages

    @property
    def all_stages(self) -> list[Stage]:
        first = Stage(start=0, patch_size=self.patch_size, batch_size=self.batch_size)
        return [first, *(stage for stage in self.stages if stage.start < self.steps)]


class Job(Training):
    """What a single run and an ablation have in common."""

    init: Annotated[str, BeforeValidator(_path), Field(min_length=1)] | None = None
    model: dict[str, Any] = Field({}, validate_default=True)
    data: Sources = Field(["photos-train"], min_length=1)
    test_data: Sources = ["photos-test"]
    val_data: Sources = []
    val_every: PositiveInt = 5000
    log_every: PositiveInt = 100
    checkpoint_every: PositiveInt = 2000

    @field_validator("model", mode="before")
    @classmethod
    def _fill_model(cls, model: Any, info: ValidationInfo) -> Any:
        model = {"preset": model} if isinstance(model, str) else model
        if not isinstance(model, dict) or info.data.get("init"):  # the file names the preset
            return model
        return {"preset": "teaformer-light", **model}


class TrainConfig(Job):
    seed: Seed = 0
    label: Label | None = None


class AblationConfig(Job):
    test_data: Sources = Field(["photos-test"], min_length=1)
    seeds: Annotated[list[Seed], BeforeValidator(_listed)] = Field([0, 1, 2], min_length=1)
    rows: dict[Label, Any] = Field(min_length=1)
    baseline: str | None = None
    latency_size: PositiveInt = 64

    @field_validator("rows", mode="before")
    @classmethod
    def _label_rows(cls, rows: Any) -> Any:
        return labelled(rows) if isinstance(rows, list | tuple) else rows

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        folders = [label.casefold() for label in self.rows]
        if len(set(folders)) < len(folders):
            raise ValueError("two labels in `rows` differ only in letter case")
        if taken := {BICUBIC, "results.csv", "results.md", "runs.csv"}.intersection(folders):
            raise ValueError(f"the label {taken.pop()!r} is taken by the report")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError(f"`seeds` repeats a seed: {self.seeds}")
        if self.baseline is not None and self.baseline not in self.rows:
            raise unknown("baseline", self.baseline, list(self.rows))
        if "attention" in self.model:
            raise ValueError("in an ablation the attention goes in `rows`, not in `model`")
        return self

    def run(self, label: str, seed: int) -> TrainConfig:
        shared = {key: getattr(self, key) for key in Job.model_fields}
        model = {**self.model, "attention": self.rows[label] or label}
        return TrainConfig(**{**shared, "model": model, "seed": seed, "label": label})


def labelled(blocks: list[Any] | tuple[Any, ...]) -> dict[str, str]:
    """Rows named after their blocks; `my_file.py:MyBlock` is labelled `MyBlock`."""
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
