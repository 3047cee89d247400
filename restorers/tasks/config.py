"""The config keys that say what a model is trained for, and how it is scored."""

from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from attnzoo.suggest import unknown
from restorers.configs.fields import Positive, Section, comma_separated
from restorers.metrics import METRICS
from restorers.tasks import TASKS, Task
from restorers.tasks.protocol import Protocol
from restorers.terminal import note

_SHORT_NAMES = {"sr": "super-resolution", "denoise": "denoising", "paired": "pairs"}


def _task_name(text: str) -> str:
    name = text.lower().replace("_", "-")
    if name not in (*TASKS, *_SHORT_NAMES):
        raise unknown("task", text, TASKS)
    return _SHORT_NAMES.get(name, name)


def _metric_name(text: str) -> str:
    if text.lower() not in METRICS:
        raise unknown("metric", text, METRICS)
    return text.lower()


def _defaults() -> dict[str, Any]:
    """Of every task's own keys."""
    return {key: value for task in TASKS.values() for key, value in task().settings().items()}


MetricName = Annotated[str, AfterValidator(_metric_name)]


class TaskConfig(Section):
    """Its extra keys are the task's own."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Any]

    task: Annotated[str, AfterValidator(_task_name)] = "super-resolution"
    mixup: Positive | None = None
    metrics: Annotated[list[MetricName], BeforeValidator(comma_separated)] = Field([])

    @classmethod
    def known_keys(cls) -> list[str]:
        return [*cls.model_fields, *_defaults()]

    @model_validator(mode="after")
    def _check_task_keys(self) -> Self:
        keys, defaults, own = self.__pydantic_extra__, _defaults(), self._task().settings()
        for key in keys.keys() - own.keys():
            if keys[key] not in (None, (), defaults[key]):
                owners = " or ".join(name for name, it in TASKS.items() if key in it.model_fields)
                what = key.removeprefix("train_").removeprefix("test_")
                raise ValueError(f"a {what} is for {owners}, but the task is {self.task}")
        keys.update(defaults | own)
        return self

    def _task(self, **model: Any) -> Task:
        kind = TASKS[self.task]
        own = {k: v for k, v in self.__pydantic_extra__.items() if k in kind.model_fields}
        return kind(**own, **model)

    def task_for(self, scale: int, channels: int | None) -> Task:
        """Refuses a model that doesn't suit the task."""
        task = self._task(scale=scale, channels=channels)
        task.check_model()
        return task

    def protocol(self, task: Task, networks: bool = True) -> Protocol:
        """A metric that can't run fails now if it was asked for. As a default, it is left out."""
        asked, shown = self.metrics or task.protocol.metrics, []
        for name, metric in METRICS.items():
            if name not in asked or (metric.network and not networks):
                continue
            try:
                if metric.network:
                    metric.network()
                shown.append(name)
            except ValueError as error:
                if self.metrics:
                    raise
                note(f"Scoring without {name.upper()}. {error}")
        return replace(task.protocol, metrics=tuple(shown))

    def task_identity(self) -> dict[str, Any]:
        """The keys that decide the weights."""
        return self._task().identity() | ({"mixup": self.mixup} if self.mixup else {})

    def trained_for(self) -> dict[str, Any]:
        """What a checkpoint keeps, so that `eval` and fine-tuning go on as its run did."""
        return {"task": self.task, "test_sigma": []} | self._task().record()
