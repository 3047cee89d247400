"""Our checkpoints: safetensors, with the model's config in the header. Nothing in one is run."""

import json
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

import attnzoo
from attnzoo.suggest import unknown
from restorers.configs.fields import Names, Source, listed
from restorers.files import write_atomically
from restorers.models import Restorer, build, official
from restorers.models.weight_files import is_safetensors, model_weights, unpickled
from restorers.shipped import MODELS
from restorers.terminal import note
from restorers.user_blocks import load_block, source_digests

FORMAT = 1
FINAL, LATEST, BEST = "model.safetensors", "checkpoint.safetensors", "best.safetensors"

_HEADER_KEY = "attnzoo"
_TRAINING = "training/"  # a run's checkpoint keeps the trainer's tensors beside the model's


def save(
    net: nn.Module,
    path: Source,
    *,
    training: Mapping[str, Any] | None = None,
    training_tensors: Mapping[str, Tensor] | None = None,
) -> None:
    """Write a checkpoint. A failed write leaves the old file as it was.

    Args:
        net: A restorer from `build` or `load`.
        path: The safetensors file.
        training, training_tensors: The trainer's state, for a run's checkpoint.
    """
    config = getattr(net, "config", None)
    if not isinstance(config, dict):
        raise ValueError(f"can't save a {type(net).__name__}: it is not one of our restorers")
    # torch.compile puts this into the names of what it wraps.
    tensors = {name.replace("_orig_mod.", ""): value for name, value in net.state_dict().items()}
    tensors.update({_TRAINING + name: value for name, value in (training_tensors or {}).items()})
    # Copied, because safetensors refuses tied weights and unusual strides.
    tensors = {
        name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in tensors.items()
    }
    code = source_digests(config)
    header = {"format": FORMAT, "model": config, "code": code, "training": training}
    header["task"] = getattr(net, "trained_for", None)
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, safetensors.torch.save(tensors, {_HEADER_KEY: json.dumps(header)}))


def load(path: Source, *, blocks: Names = None, **options: Any) -> Restorer:
    """A restorer on the CPU, in eval mode.

    Args:
        path: A checkpoint, a run's folder or an official file; failing those, a shipped model.
        blocks: Any blocks of your own that it uses, as `my_file.py:MyBlock`.
        **options: Those of `build`. They override what the file says or implies.
    """
    file = find_checkpoint(path)
    ours = _is_ours(file)
    header, weights = _read_ours(file, listed(blocks)) if ours else _read_official(file)
    config = header["model"]
    with torch.random.fork_rng(devices=[]):
        net: Any = build(**config | options)
    net.trained_for = header.get("task")
    try:
        net.load_state_dict(weights)
    except RuntimeError as error:
        first = str(error).splitlines()[1].strip()
        model = f"{config['preset']} with the options given" if options else config["preset"]
        message = f"the weights in {file} don't fit {model}: {textwrap.shorten(first, 200)}"
        if "attention" in options:
            message += " For another attention, load it as it is, then call attnzoo.swap"
        elif not (ours or options):
            message += " Build a relative such as HAT with its own code, and see attnzoo.swap"
        raise ValueError(message) from error
    return net.eval()


def trained_for(path: Source) -> dict[str, Any]:
    """The config keys of a checkpoint's task, if it records one."""
    file = find_checkpoint(path)
    return (read_header(file).get("task") if _is_ours(file) else None) or {}


def _is_ours(file: Path) -> bool:
    if not is_safetensors(file):
        return False
    with _opened(file) as content:
        return _HEADER_KEY in (content.metadata() or {})


def _read_official(file: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    stored = safetensors.torch.load_file(file) if is_safetensors(file) else unpickled(file)
    try:
        config, weights = official.convert(model_weights(stored))
    except ValueError as error:
        raise ValueError(f"can't load {file}: {error}") from error
    return {"model": config}, weights


def _read_ours(file: Path, blocks: Sequence[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    header, weights = read_checkpoint(file)
    supplied = [load_block(block) for block in blocks]
    config = header["model"]
    config["attention"] = [
        {**layer, "name": _registered(layer["name"], supplied, file)}
        for layer in config["attention"]
    ]
    for name, digest in source_digests(config).items():
        if digest not in header["code"].values():
            note(f"The code of {name} has changed since {file} was saved")
    return header, weights


def read_checkpoint(file: Path, training: bool = False) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The header, with the model's tensors or else the trainer's."""
    with _opened(file) as content:
        header = _header(content, file)
        names = [name for name in content.keys() if name.startswith(_TRAINING) == training]  # noqa: SIM118
        return header, {n.removeprefix(_TRAINING): content.get_tensor(n) for n in names}


def read_header(file: Path) -> dict[str, Any]:
    with _opened(file) as content:
        return _header(content, file)


def _header(content: Any, file: Path) -> dict[str, Any]:
    text = (content.metadata() or {}).get(_HEADER_KEY)
    if text is None:
        raise ValueError(f"{file} is safetensors, but was not written by restorers.save")
    header = json.loads(text)
    check_format(header, FORMAT, file)
    return header


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, "pt") as content:
            yield content
    except SafetensorError as error:
        raise ValueError(f"{file} is cut short, or is not a safetensors checkpoint") from error


def check_format(record: Mapping[str, Any], supported: int, file: Path) -> None:
    if record.get("format") != supported:
        raise ValueError(
            f"{file} has format {record.get('format')}; this version of attnzoo reads {supported}"
        )


def find_checkpoint(path: Source) -> Path:
    """The file itself, a shipped model, or the latest weights of the one run under a folder."""
    path = Path(path).expanduser()
    if not path.exists():
        return _shipped(path)
    if not path.is_dir():
        return path
    for folders in ([path], path.glob("seed-*"), path.glob("*/seed-*")):
        runs = [
            run / FINAL if (run / FINAL).exists() else run / LATEST
            for run in sorted(folders)
            if (run / FINAL).exists() or (run / LATEST).exists()
        ]
        if len(runs) == 1:
            return runs[0]
        if runs:
            raise ValueError(f"{path} holds {len(runs)} runs: name one, such as {runs[0].parent}")
    raise ValueError(f"{path} holds no checkpoint")


def _shipped(path: Path) -> Path:
    name = str(path).lower()
    if name in MODELS:
        return MODELS[name]
    message = f"no such checkpoint or run folder: {path}"
    if len(path.parts) == 1 and not path.suffix:
        message += f", and {unknown('shipped model', str(path), MODELS)}"
    raise ValueError(message)


def _registered(name: str, supplied: list[str], file: Path) -> str:
    for candidate in supplied:  # the same class, though its file may have been renamed
        if ":" in name and candidate.rpartition(":")[2] == name.rpartition(":")[2]:
            return candidate
    if name not in attnzoo.names():
        raise ValueError(
            f"{file} uses your own block {name!r}, and a checkpoint never imports code: "
            "supply it with --block my_file.py:MyBlock (in Python, blocks=)"
        )
    return name
