"""The config of an ablation: an experiment, with rows and seeds."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

import attnzoo
from attnzoo.suggest import unknown
from restorers.ablation.rows import (
    Settings,
    block_of,
    check_settable,
    combinations,
    labelled,
    settings_of,
    swept,
)
from restorers.configs.fields import Label, Positive, Seed, Sources, comma_separated, listed
from restorers.configs.reading import checked, overridden
from restorers.models.baselines import BICUBIC
from restorers.training.config import LARGEST_PATCH, ExperimentConfig, TrainConfig

_FILES = ("results.csv", "results.html", "results.md", "results.tex", "runs.csv", "sets.csv")
TUNING_FOLDER, TUNING_SEED = "tuning", 999_999

Diagnostic = Literal["equivariance", "ntk", "srga"]


def _diagnostics(value: Any) -> Any:
    return list(get_args(Diagnostic)) * value if isinstance(value, bool) else comma_separated(value)


class AblationConfig(ExperimentConfig):
    test_data: Sources = Field(["photos-test"], min_length=1)
    seeds: Annotated[list[Seed], BeforeValidator(listed)] = Field([0, 1, 2], min_length=1)
    rows: Annotated[dict[Label, Any], BeforeValidator(lambda x: swept(labelled(x)))] = Field(
        min_length=1
    )
    baseline: str | None = None
    match: Literal["params", "macs"] | None = None
    tune: dict[str, Any] | None = None
    resolve: Positive | None = None
    max_seeds: int = Field(20, ge=3, le=1000)
    latency_size: PositiveInt = Field(64, le=LARGEST_PATCH)
    compile: bool = True
    diagnostics: Annotated[list[Diagnostic], BeforeValidator(_diagnostics)] = _diagnostics(True)
    processes: PositiveInt | None = None

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        folders = [label.casefold() for label in self.rows]
        if len(set(folders)) < len(folders):
            raise ValueError("two labels in `rows` differ only in letter case")
        if taken := {BICUBIC, *_FILES, *[TUNING_FOLDER] * bool(self.tune)}.intersection(folders):
            raise ValueError(f"the label {taken.pop()!r} is taken by the report")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError(f"`seeds` repeats a seed: {self.seeds}")
        if self.baseline is not None and self.baseline not in self.rows:
            raise unknown("baseline", self.baseline, list(self.rows))
        if "attention" in self.model:
            raise ValueError("in an ablation the attention goes in `rows`, not in `model`")
        if self.match and self.init:
            raise ValueError("`match` resizes models, but `init` fixes their size")
        for label in self.rows:
            self.block(label)
            self.settings(label)
        return self

    @model_validator(mode="after")
    def _check_tuning(self) -> Self:
        if not self.tune:
            return self
        combinations(self.tune, "`tune`")
        check_settable(self.tune, "`tune`")
        if not self.val_data:
            raise ValueError("`tune` needs `val_data`: a choice on the test images would flatter")
        if TUNING_SEED in self.seeds:
            raise ValueError(f"the seed {TUNING_SEED} is kept for `tune`")
        if self.match and any(key.startswith("model.") for key in self.tune):
            raise ValueError("`tune` can't change the model when `match` sizes it")
        return self

    @property
    def baseline_label(self) -> str:
        return self.baseline or next(iter(self.rows))

    def block(self, label: str) -> Any:
        return block_of(label, self.rows[label])

    def block_names(self, label: str) -> list[str]:
        return [x["name"] if isinstance(x, Mapping) else x for x in listed(self.block(label))]

    def settings(self, label: str) -> Settings:
        """What the row itself sets."""
        return settings_of(label, self.rows[label])

    def candidates(self, label: str) -> list[Settings]:
        """What `tune` tries for a row. It leaves alone the keys that the row sets."""
        free = {key: x for key, x in (self.tune or {}).items() if key not in self.settings(label)}
        return combinations(free, "`tune`") if free else []

    def is_control(self, label: str) -> bool:
        """Whether the row's every block is `none`."""
        names = ("none", "attnzoo.none", *attnzoo.info("none").aliases)
        return all(name.lower() in names for name in self.block_names(label))

    def run(self, label: str, seed: int, settings: Settings | None = None) -> TrainConfig:
        """`settings` come on top of the row's own."""
        shared = {key: getattr(self, key) for key in ExperimentConfig.known_keys()}
        model = {**self.model, "attention": self.block(label)}
        values = {**shared, "model": model, "seed": seed, "label": label}
        try:
            return checked(TrainConfig, overridden(values, self.settings(label) | (settings or {})))
        except ValueError as error:
            raise ValueError(f"{label}: {error}") from None
