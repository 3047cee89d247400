"""The config of a run: its model and images, beside the trainer's keys."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from restorers.configs.fields import Label, Seed, Sources, as_path
from restorers.configs.training import Monitoring, Training
from restorers.tasks import TASKS
from restorers.tasks.config import TaskConfig


class ExperimentConfig(Training, Monitoring, TaskConfig):
    """What a single run and an ablation have in common."""

    init: Annotated[str, BeforeValidator(as_path), Field(min_length=1)] | None = None
    model: dict[str, Any] = Field({}, validate_default=True)
    data: Sources = Field(["photos-train"], min_length=1)
    test_data: Sources = Field(["photos-test"])
    val_data: Sources = Field([])
    allow_overlap: bool = False

    @field_validator("model", mode="before")
    @classmethod
    def _fill_model(cls, model: Any, info: ValidationInfo) -> Any:
        model = {"preset": model} if isinstance(model, str) else model
        if not isinstance(model, dict) or info.data.get("init"):  # the file names the preset
            return model
        task = TASKS.get(info.data.get("task", ""))  # absent if it was misspelt
        upscales = not task or task.enlarges or model.get("scale", 1) != 1
        return {"preset": "teaformer-light" if upscales else "teaformer-unet", **model}


class TrainConfig(ExperimentConfig):
    seed: Seed = 0
    label: Label | None = None
