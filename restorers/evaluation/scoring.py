"""Scores a model on datasets. Validation, `eval` and the ablation all come through here."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from attnzoo.counting import evaluating
from restorers.configs.fields import Names, Source, listed
from restorers.configs.reading import checked
from restorers.data.datasets import find_datasets
from restorers.devices import Device, pick_device
from restorers.evaluation.cases import Case, cases_of
from restorers.evaluation.results import DatasetScore, Evaluation, ImageScore, means
from restorers.models.baselines import Identity
from restorers.models.ensemble import SelfEnsemble
from restorers.models.opening import ModelDescriptor, open_model
from restorers.restoring.inference import Inference
from restorers.tasks import TASKS, Denoising, DualPixel, SuperResolution
from restorers.tasks.config import TaskConfig
from restorers.terminal import note, track

Spread = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]
"""Maps a function over items, and keeps their order."""


def evaluate(
    model: nn.Module | Source,
    data: Source | Sequence[Source],
    *,
    task: str | None = None,
    scale: int | None = None,
    sigma: float | str | Sequence[float | str] | None = None,
    metrics: Names = None,
    self_ensemble: bool = False,
    save: Source | None = None,
    blocks: Names = None,
    device: Device = None,
) -> Evaluation:
    """Score a model under its task's published protocol.

    Args:
        model: A module, anything that `load` opens, "bicubic" or "identity".
        data: Folders, images, or names of datasets.
        task, sigma: The task and its noise levels. By default what the model was trained for.
        scale: Needed for bicubic, and for a module without a `scale`.
        metrics: Those to show. By default the task's.
        self_ensemble: Whether to average over the eight rotations and flips.
        save: A CSV file for each image's scores.
        blocks: As for `load`.
        device: As for `train`, but by default a module is scored where it is.
    """
    table = None if save is None else _csv_path(save)
    opened = open_model(model, scale, blocks)
    config = _task_config(opened, task, sigma, metrics)
    channels = TASKS[config.task].usual_channels
    if isinstance(opened.net, Identity):  # it takes whatever the task gives it
        opened = open_model(Identity(channels or 3))
    else:
        channels = opened.in_channels or channels or 3
    chosen = config.task_for(opened.scale, channels)
    datasets = find_datasets(data, "test", chosen.find)
    if not datasets:
        raise ValueError("no data to score on")
    cases = cases_of(datasets, chosen, config.protocol(chosen))
    if isinstance(model, nn.Module):
        device = device or next((weight.device for weight in opened.weights), None)
    device = pick_device(device)
    opened = opened.to(device)
    if self_ensemble:
        opened = replace(opened, net=SelfEnsemble(opened.net))
    scores = score(opened, cases, device, lambda f, items: map(f, track(items, "scoring")))
    if table:
        scores.save(table)
    return scores


def _csv_path(save: Source) -> Path:
    path = Path(save).expanduser()
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise ValueError(f"the scores are saved as a file that ends in .csv, not as {path}")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _task_config(model: ModelDescriptor, task: str | None, sigma: Any, metrics: Any) -> TaskConfig:
    """What was asked for; else what the checkpoint says; else the one task that could be meant."""
    record = dict(model.trained_for)
    if task is None:
        if record:
            task = record["task"]
        elif model.scale > 1:
            task = SuperResolution.name
        elif model.in_channels == DualPixel.usual_channels:
            task = DualPixel.name
        elif listed(sigma):
            task = Denoising.name
        else:
            others = ", ".join(name for name, each in TASKS.items() if not each.enlarges)
            raise ValueError(
                "this model's scale is 1, and it doesn't say what it was trained for: "
                f"pass --task with one of {others}"
            )
    flags = {"task": "--task", "test_sigma": "--sigma", "metrics": "--metrics"}
    task = checked(TaskConfig, {"task": task}, flags).task
    values = record if record.get("task") == task else {"task": task}
    if listed(sigma):
        values = values | {"test_sigma": sigma}
    return checked(TaskConfig, values | {"metrics": metrics}, flags)


def score(
    model: ModelDescriptor | nn.Module,
    datasets: Mapping[str, Sequence[Case]],
    device: torch.device,
    spread: Spread = map,
) -> Evaluation:
    """`spread` may share the images out among processes."""
    cases = [case for each in datasets.values() for case in each]
    task, protocol = cases[0].task, cases[0].protocol
    model = open_model(model, task.scale)
    inference = Inference(model, device)
    with evaluating(model.net):
        images = iter(list(spread(partial(_score_image, inference), cases)))
    scores = [
        DatasetScore.of(name, [next(images) for _ in each], [case.part for case in each])
        for name, each in datasets.items()
    ]
    tiled = sum(each.tiled for each in scores)
    words = f"{protocol}{'; self-ensemble of 8' * isinstance(model.net, SelfEnsemble)}"
    words += f"; images tiled to fit in memory: {tiled}" if tiled else ""
    return Evaluation(
        means(scores), str(task), task.scale, words, protocol.metrics, tiled, scores, task.balanced
    )


def _score_image(inference: Inference, case: Case) -> ImageScore:
    pair = case.read()
    case.protocol.check(pair.path, pair.ground_truth.shape)
    try:
        output = inference(pair.degraded)
    except FloatingPointError:
        raise FloatingPointError(f"the model's output for {pair.path} is not finite") from None
    if output.tiles > 1:
        note(f"{pair.path} was cut into {output.tiles} tiles to fit, which changes its score")
    values = case.protocol.score(output.pixels, pair.ground_truth, inference.device)
    return ImageScore(values, pair.name, output.tiles)
