"""Weights as other code saves them. Nothing in a file is run."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from attnzoo.devices import is_out_of_memory
from restorers.models.pickles import read_without_objects

State = dict[str, Tensor]

SETTINGS_KEY = "metadata"
"""Where traiNNer-redux keeps the arguments of the model's class, in either format."""

_AVERAGED = ("params_ema", "params-ema", "state_dict_ema", "ema_model", "model_ema", "ema")
_CONTAINERS = (*_AVERAGED, "params", "state_dict", "model", "model_state_dict", "net", "generator")
_WRAPPERS = re.compile(r"^((module|_orig_mod|netG)\.)+")  # of DataParallel, torch.compile and KAIR
# Of torch's AveragedModel, of ema-pytorch, and of thop's profiler.
_COUNTERS = re.compile(r"n_averaged|step|initted|(.*\.)?total_(ops|params)")


def is_safetensors(file: Path) -> bool:
    """By its content, whatever its name: a length of 8 bytes, then JSON."""
    with file.open("rb") as content:
        return content.read(9)[8:] == b"{"


@contextmanager
def open_safetensors(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, "pt") as content:
            yield content
    except SafetensorError as error:
        raise ValueError(f"{file} is cut short, or is not a safetensors checkpoint") from error


def read_weights(file: Path) -> tuple[list[State], dict[str, Any]]:
    """The state dicts that may be the model's, likeliest first, and the settings that it states."""
    if is_safetensors(file):
        with open_safetensors(file) as content:
            stored = {name: content.get_tensor(name) for name in content.keys()}  # noqa: SIM118
            beside = {key: _parsed(text) for key, text in (content.metadata() or {}).items()}
        stated = beside.get(SETTINGS_KEY, beside)
    else:
        stored = _unpickled(file)
        if not isinstance(stored, Mapping):
            raise ValueError(f"{file} holds a {type(stored).__name__}, not named weights")
        stated = stored.get(SETTINGS_KEY)
    return list(_states(stored)), dict(stated) if isinstance(stated, Mapping) else {}


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _unpickled(file: Path) -> Any:
    # spandrel's own loader would hand a TorchScript file to torch.jit.load, which runs its code.
    with file.open("rb") as content, warnings.catch_warnings(action="ignore"), suppress(Exception):
        return torch.load(content, map_location="cpu", weights_only=True)
    try:
        return read_without_objects(file)
    except Exception as error:  # damage can fail at any step of the unpickler
        if isinstance(error, RuntimeError) and is_out_of_memory(error):
            raise
        raise ValueError(f"{file} is cut short, or is not a file of weights") from error


def _states(stored: Mapping[Any, Any], depth: int = 3) -> Iterator[State]:
    """A trainer nests the weights, and a converter to safetensors joins the names."""
    state = {
        _WRAPPERS.sub("", name): value
        for name, value in stored.items()
        if isinstance(name, str) and isinstance(value, Tensor) and not _COUNTERS.fullmatch(name)
    }
    if state:  # as it is first, since ESRGAN's own names begin with "model."
        yield without_pruning(state)
    nested = {key: value for key, value in stored.items() if isinstance(value, Mapping)}
    others = [
        value
        for key, value in nested.items()
        if key not in _CONTAINERS and any(isinstance(x, Tensor) for x in value.values())
    ]
    inner = [nested.get(key) or _under(f"{key}.", state) for key in _CONTAINERS]
    for each in filter(None, inner + others * (len(others) == 1) if depth else ()):
        yield from _states(each, depth - 1)


def _under(prefix: str, state: State) -> State:
    return {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}


def without_pruning(state: State) -> State:
    """`torch.nn.utils.prune` keeps a weight as two tensors, whose product it is."""
    state = dict(state)
    for name in [name.removesuffix("_orig") for name in state if name.endswith("_orig")]:
        weight, mask = state[f"{name}_orig"], state.get(f"{name}_mask")
        if mask is not None and mask.shape == weight.shape:
            state[name] = state.pop(f"{name}_orig") * state.pop(f"{name}_mask")
    return state


def count(state: Mapping[str, Tensor]) -> int:
    """The numbers that are really stored: a view may repeat one number any number of times."""
    sizes = {
        x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() // x.element_size()
        for x in state.values()
    }
    return sum(sizes.values())


def packed(state: Mapping[str, Tensor]) -> State:
    """Copies on the CPU, because safetensors refuses tied weights and unusual strides."""
    return {
        name: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in state.items()
    }
