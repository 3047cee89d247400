"""The config of a run. The defaults are the published protocol's for super-resolution."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from attnzoo.suggest import unknown
from restorers.configs.fields import Fraction, Label, Positive, Section, Seed, Sources, as_path
from restorers.losses import LOSSES
from restorers.tasks import TASKS
from restorers.tasks.config import TaskConfig

# Published schedules reach 64 patches of 256×256, which is a sixteenth of these pixels.
MOST_PATCHES, LARGEST_PATCH, MOST_PIXELS = 4096, 2048, 2**26


class Stage(Section):
    """From step `start` on, training uses these sizes."""

    start: int = Field(ge=0)
    patch_size: PositiveInt
    batch_size: PositiveInt


class Optimisation(Section):
    """What decides the weights, with the model, the images and the seed."""

    steps: PositiveInt
    patch_size: PositiveInt = 64
    batch_size: PositiveInt = 32
    stages: list[Stage] = Field([])
    loss: str = "l1"
    lr: Positive = 2e-4
    min_lr: float = Field(0.0, ge=0)
    warmup_steps: int = Field(0, ge=0)
    constant_steps: int = Field(0, ge=0)
    betas: tuple[Fraction, Fraction] = (0.9, 0.99)
    weight_decay: float = Field(0.0, ge=0)
    clip_norm: Positive | None = None
    ema: Fraction = 0.999
    precision: Literal["auto", "float32", "bfloat16"] = "auto"

    @field_validator("loss")
    @classmethod
    def _loss_is_known(cls, loss: str) -> str:
        if loss not in LOSSES:
            raise unknown("loss", loss, list(LOSSES))
        return loss

    @field_validator("stages")
    @classmethod
    def _stages_rise(cls, stages: list[Stage]) -> list[Stage]:
        starts = [0, *(stage.start for stage in stages)]
        if starts != sorted(set(starts)):
            raise ValueError("each stage must start after step 0 and after the one before it")
        return stages

    @model_validator(mode="after")
    def _batches_are_within_limits(self) -> Self:
        for stage in self.all_stages:
            count, side = stage.batch_size, stage.patch_size
            for what, size, limit in (
                ("batch_size", count, MOST_PATCHES),
                ("patch_size", side, LARGEST_PATCH),
                ("batch_size × patch_size²", count * side**2, MOST_PIXELS),
            ):
                if size > limit:
                    where = f" from step {stage.start} on" if stage.start else ""
                    raise ValueError(f"{what} is {size:,}{where}, but the limit is {limit:,}")
        return self

    @property
    def all_stages(self) -> list[Stage]:
        first = Stage(start=0, patch_size=self.patch_size, batch_size=self.batch_size)
        return [first, *(stage for stage in self.stages if stage.start < self.steps)]


class Training(Optimisation):
    """With the ways to run a step, which may change when a run resumes."""

    accumulate: PositiveInt = 1
    recompute: bool = False
    cuda_graphs: bool = True


class Monitoring(Section):
    """What a run reports and saves as it goes. None of it changes the weights."""

    val_every: PositiveInt = 5000
    log_every: PositiveInt = 100
    checkpoint_every: PositiveInt = 2000
    checkpoint_minutes: Positive = 15.0
    tensorboard: bool = True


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
