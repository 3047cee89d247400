"""Our checkpoints: safetensors, with the model's config in the header. Nothing in one is run."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import BaseModel, ValidationError
from torch import Tensor, nn

import attnzoo
from attnzoo.registry import BUILT_IN, OURS, find
from attnzoo.suggest import unknown
from restorers.configs.fields import Names, Source, listed
from restorers.configs.options import file_with_options
from restorers.files import write_atomically
from restorers.models import Restorer
from restorers.models.assembling import loading, one_line, with_weights
from restorers.models.foreign import load_foreign
from restorers.models.spandrel_model import SPANDREL, SpandrelModel
from restorers.models.weight_files import is_safetensors, open_safetensors, packed, without_pruning
from restorers.shipped import MODELS
from restorers.terminal import note
from restorers.user_blocks import load_block, source_digests

FORMAT = 2
"""A preset is still written as 1, so that earlier releases open it. 2 added spandrel's models."""
FINAL, LATEST, BEST = "model.safetensors", "checkpoint.safetensors", "best.safetensors"

_HEADER_KEY = "attnzoo"
_TRAINING = "training/"  # a run's checkpoint keeps the trainer's tensors beside the model's


class _Block(BaseModel):
    name: str


class _Config(BaseModel):
    preset: str
    attention: list[_Block]


class _Task(BaseModel):
    task: str


class _Header(BaseModel):
    """What is read before a constructor can check the rest."""

    model: _Config
    code: dict[str, str] = {}
    task: _Task | None = None
    training: dict[str, Any] | None = None


def save(
    net: nn.Module,
    path: Source,
    *,
    training: Mapping[str, Any] | None = None,
    training_tensors: Mapping[str, Tensor] | None = None,
) -> None:
    """Write a checkpoint. A failed write leaves the old file as it was.

    Args:
        net: A restorer from `build` or `load`. One that would not load again is refused.
        path: The safetensors file.
        training, training_tensors: The trainer's state, for a run's checkpoint.
    """
    config = getattr(net, "config", None)
    if not (isinstance(config, dict) and "preset" in config):
        raise ValueError(
            f"can't save a {type(net).__name__}: it is not from restorers.build or restorers.load"
        )
    tensors = packed(weights_of(net))
    if training is None:  # the trainer's model is as it was built
        try:
            with_weights(config, tensors, {})
        except ValueError as error:
            raise ValueError(
                f"can't save a model whose layers were changed other than by attnzoo.swap, since "
                f"it would not load: {one_line(error)}"
            ) from error
    tensors |= packed({_TRAINING + name: x for name, x in (training_tensors or {}).items()})
    header = {
        "format": FORMAT if config["preset"] == SPANDREL else 1,
        "model": config,
        "code": source_digests(config),
        "training": training,
        "task": getattr(net, "trained_for", None) or None,
    }
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, safetensors.torch.save(tensors, {_HEADER_KEY: json.dumps(header)}))


def weights_of(net: nn.Module) -> dict[str, Tensor]:
    """Its state dict, as it would be without `torch.compile` and with any pruning made final."""
    return without_pruning({k.replace("_orig_mod.", ""): x for k, x in net.state_dict().items()})


def load(path: Source, *, blocks: Names = None, **options: Any) -> Restorer:
    """A restorer on the CPU, in eval mode.

    Args:
        path: A checkpoint, a run's folder or any file that spandrel opens; failing those, a shipped
            model. Options may follow it, as in "hat.pth:img_range=255,mean=0.5".
        blocks: Any blocks of your own that it uses, as `my_file.py:MyBlock`.
        **options: Those of `build`, or of the author's class. They override what the file says.
    """
    file, options = find_checkpoint(path), file_with_options(path)[1] | options
    net = (
        _load_ours(file, listed(blocks), options) if _is_ours(file) else load_foreign(file, options)
    )
    if isinstance(net, SpandrelModel):
        attnzoo.accelerate(net.model)
    return net.eval()


def trained_for(path: Source) -> dict[str, Any]:
    """The config keys of a checkpoint's task, if it records one."""
    file = find_checkpoint(path)
    return (read_header(file).get("task") if _is_ours(file) else None) or {}


def _is_ours(file: Path) -> bool:
    if not is_safetensors(file):
        return False
    with open_safetensors(file) as content:
        return _HEADER_KEY in (content.metadata() or {})


def _load_ours(file: Path, blocks: Sequence[str], options: Mapping[str, Any]) -> Restorer:
    header, weights = read_checkpoint(file)
    supplied = [load_block(block) for block in blocks]
    config = header["model"]
    config["attention"] = [
        {**layer, "name": _registered(layer["name"], header.get("code", {}), supplied, file)}
        for layer in config["attention"]
    ]
    for name, digest in source_digests(config).items():
        if digest not in header.get("code", {}).values():
            note(f"The code of {name} has changed since {file} was saved")
    with loading(file):
        net = with_weights(config, weights, options)
    net.trained_for = header.get("task")
    return net


def read_checkpoint(file: Path, training: bool = False) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The header, with the model's tensors or else the trainer's."""
    with open_safetensors(file) as content:
        header = _header(content, file)
        names = [name for name in content.keys() if name.startswith(_TRAINING) == training]  # noqa: SIM118
        return header, {n.removeprefix(_TRAINING): content.get_tensor(n) for n in names}


def read_header(file: Path) -> dict[str, Any]:
    with open_safetensors(file) as content:
        return _header(content, file)


def _header(content: Any, file: Path) -> dict[str, Any]:
    text = (content.metadata() or {}).get(_HEADER_KEY)
    if text is None:
        raise ValueError(f"{file} is safetensors, but was not written by restorers.save")
    try:
        header = {**json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        raise ValueError(f"the header of {file} is damaged: it is not a JSON object") from None
    check_format(header, FORMAT, file)
    try:
        _Header.model_validate(header)
    except ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(map(str, error["loc"]))
        problem = "is missing" if error["type"] == "missing" else "has the wrong type"
        raise ValueError(f"the header of {file} is damaged: {key!r:.80} {problem}") from None
    return header


def check_format(record: Mapping[str, Any], latest: int, file: Path) -> None:
    if record.get("format") not in range(1, latest + 1):
        raise ValueError(
            f"{file} has format {record.get('format')!r:.20}; "
            f"this version of attnzoo reads up to {latest}"
        )


def find_checkpoint(path: Source) -> Path:
    """The file itself, a shipped model, or the latest weights of the one run under a folder."""
    path = Path(file_with_options(path)[0]).expanduser()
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


def _registered(name: str, code: Mapping[str, str], supplied: list[str], file: Path) -> str:
    """Today's name of the block that a file means: the user's own if it has a hash in `code`."""
    for candidate in supplied:  # the same class, though its file may have been renamed
        if ":" in name and candidate.rpartition(":")[2] == name.rpartition(":")[2]:
            return candidate
    if name not in code and (ours := find(OURS + name.removeprefix(OURS))):
        return ours.name
    if name not in attnzoo.names() or attnzoo.info(name).cls in BUILT_IN:
        raise ValueError(
            f"{file} uses your own block {name!r}, and a checkpoint never imports code: "
            "supply it with --block my_file.py:MyBlock (in Python, blocks=)"
        )
    return name
