"""Weights as other code saves them. Nothing in a file is run."""

import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_CONTAINERS = ("params_ema", "params", "state_dict", "model")  # the averaged weights first
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")  # of DataParallel and torch.compile


def is_safetensors(file: Path) -> bool:
    """By its content, whatever its name: a length of 8 bytes, then JSON."""
    with file.open("rb") as content:
        return content.read(9)[8:] == b"{"


def unpickled(file: Path) -> Any:
    """What `torch.save` wrote, if that is only tensors and plain values."""
    with file.open("rb") as content, warnings.catch_warnings(action="ignore"):
        try:
            return torch.load(content, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # damage can fail at any step of the unpickler
            named = re.search(r"GLOBAL (\S+)", str(error))
            if named and isinstance(error, pickle.UnpicklingError):
                raise ValueError(
                    f"{file} holds pickled code ({named[1]:.80}), which is never run. "
                    "Where you trust it, save the model's state_dict alone, and load that"
                ) from None
            raise ValueError(f"{file} is cut short, or is not a file of weights") from error


def model_weights(stored: Any) -> dict[str, Tensor]:
    """The model's state dict, out of whatever a trainer put around it."""
    if not isinstance(stored, Mapping):
        raise ValueError(f"it holds a {type(stored).__name__}, not named weights")
    for key in _CONTAINERS:
        if isinstance(stored.get(key), Mapping) and stored[key]:
            return model_weights(stored[key])
        # safetensors has no nesting, so converters join the names.
        joined = {
            name.removeprefix(f"{key}."): value
            for name, value in stored.items()
            if str(name).startswith(f"{key}.")
        }
        if joined:
            return model_weights(joined)
    return {
        _WRAPPERS.sub("", name): value
        for name, value in stored.items()
        if isinstance(name, str) and isinstance(value, Tensor)
    }
