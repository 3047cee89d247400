"""The config of an ablation: an experiment, with rows and seeds."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

import attnzoo
from attnzoo.suggest import unknown
from restorers.configs.fields import Label, Seed, Sources, listed
from restorers.models.baselines import BICUBIC
from restorers.training.config import LARGEST_PATCH, ExperimentConfig, TrainConfig

_FILES = ("results.csv", "results.html", "results.md", "results.tex", "runs.csv", "sets.csv")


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


class AblationConfig(ExperimentConfig):
    test_data: Sources = Field(["photos-test"], min_length=1)
    seeds: Annotated[list[Seed], BeforeValidator(listed)] = Field([0, 1, 2], min_length=1)
    rows: Annotated[dict[Label, Any], BeforeValidator(labelled)] = Field(min_length=1)
    baseline: str | None = None
    latency_size: PositiveInt = Field(64, le=LARGEST_PATCH)
    diagnostics: bool = True

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        folders = [label.casefold() for label in self.rows]
        if len(set(folders)) < len(folders):
            raise ValueError("two labels in `rows` differ only in letter case")
        if taken := {BICUBIC, *_FILES}.intersection(folders):
            raise ValueError(f"the label {taken.pop()!r} is taken by the report")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError(f"`seeds` repeats a seed: {self.seeds}")
        if self.baseline is not None and self.baseline not in self.rows:
            raise unknown("baseline", self.baseline, list(self.rows))
        if "attention" in self.model:
            raise ValueError("in an ablation the attention goes in `rows`, not in `model`")
        return self

    def is_control(self, label: str) -> bool:
        """Whether the row's every block is `none`."""
        blocks = listed(self.rows[label] or label)
        names = (block["name"] if isinstance(block, Mapping) else block for block in blocks)
        return all(name.lower() in ("none", *attnzoo.info("none").aliases) for name in names)

    def run(self, label: str, seed: int) -> TrainConfig:
        shared = {key: getattr(self, key) for key in ExperimentConfig.known_keys()}
        model = {**self.model, "attention": self.rows[label] or label}
        return TrainConfig(**{**shared, "model": model, "seed": seed, "label": label})
