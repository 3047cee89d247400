"""A config and its weights as a model, or else one line on why they make none."""

import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from restorers.models.base import Restorer
from restorers.models.limits import MAX_CHANNELS
from restorers.models.presets import PRESETS, from_config
from restorers.models.weight_files import State, count
from restorers.user_blocks import failure_in_user_code


def with_weights(config: Mapping[str, Any], weights: State, options: Mapping[str, Any]) -> Restorer:
    config = {**config, **options}
    if config["preset"] in PRESETS and isinstance(config.get("mean"), int | float):
        config["mean"] = [config["mean"]] * min(config.get("in_channels", 3), MAX_CHANNELS)
    with torch.random.fork_rng(devices=[]):
        net = from_config(config, count(weights))
    try:
        net.load_state_dict(weights)
    except RuntimeError as error:
        model = config.get("architecture", config["preset"])
        message = f"the weights don't fit {model}{' with the options given' * bool(options)}"
        message += f": {one_line(error)}"
        if "attention" in options:
            message += " For another attention, load it as it is, then call attnzoo.swap"
        raise ValueError(message) from error
    return net


@contextmanager
def loading(file: Path) -> Iterator[None]:
    """What a file holds reaches constructors that can fail in any way, and draw random numbers."""
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except Exception as error:
        raise ValueError(f"can't load {file}: {one_line(error)}") from error


def one_line(error: Exception) -> str:
    text = failure_in_user_code(error) or str(error)
    if text.startswith("Error(s) in loading state_dict"):
        return textwrap.shorten(text.splitlines()[1], 200)
    if not isinstance(error, ValueError):
        text = f"{type(error).__name__}: {text}"
    return " ".join(text.split())[:600]
