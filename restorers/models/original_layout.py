"""The way back: a model's weights as its authors' code names them, for spandrel and BasicSR."""

import io
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

import attnzoo
from attnzoo.counting import evaluating
from attnzoo.seeding import seeded
from restorers.configs.fields import Names, Source
from restorers.files import write_atomically
from restorers.models import official, spandrel_model
from restorers.models.assembling import one_line, with_weights
from restorers.models.checkpoint import weights_of
from restorers.models.foreign import sample_image
from restorers.models.opening import open_model
from restorers.models.restormer import Restormer
from restorers.models.spandrel_model import SpandrelModel
from restorers.models.swinir import SwinIR
from restorers.models.weight_files import SETTINGS_KEY, State, packed
from restorers.terminal import note

TOLERANCE = 1e-4
_UPSAMPLERS = {
    "classical": "pixelshuffle",
    "direct": "pixelshuffledirect",
    "nearest": "nearest+conv",
}
_TRAINING_SIDE = 64  # a SwinIR keeps masks for one size, and BasicSR's configs have this one

Layout = tuple[State, dict[str, Any]]
"""The weights, and the settings of the authors' class."""
Attempt = tuple[nn.Module, dict[str, Any]]
"""A model from those weights, and the settings that it had to be told."""


@dataclass(frozen=True)
class Written:
    """`difference` is the largest between our image and that of the file, opened again.

    `settings` are those that spandrel guesses wrongly. Another program must be told them.
    """

    path: Path
    architecture: str
    difference: float
    settings: dict[str, Any]


def export_weights(
    model: nn.Module | Source, path: Source, *, overwrite: bool = False, blocks: Names = None
) -> Written:
    """Write a .pth or .safetensors file in the original layout, or say why the model has none."""
    path = Path(path).expanduser()
    if path.exists() and not overwrite:
        raise ValueError(f"{path} exists: pass --overwrite to replace it")
    opened = open_model(model, blocks=blocks, default_scale=1)
    net: Any = opened.to(torch.device("cpu")).net
    if type(net) not in _LAYOUTS:
        raise ValueError(
            f"a {type(net).__name__} has no original layout: only a model that spandrel opens, "
            "or a SwinIR or Restormer preset, has one"
        )
    architecture = net.architecture if isinstance(net, SpandrelModel) else type(net).__name__
    wanted = _image(net)  # first, since SPAN brings its merged weights up to date as it runs
    try:
        with torch.random.fork_rng(devices=[]):
            state, settings = _LAYOUTS[type(net)](net)
            difference, hidden = _checked(wanted, _opened_again(architecture, state, settings))
    except Exception as error:
        raise ValueError(
            f"this model can't be written as a {architecture}: {one_line(error).rstrip('.')}. "
            "Keep our checkpoint, or export it as .onnx"
        ) from error
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, _serialised(packed(state), settings, path))
    if hidden:
        listing = ", ".join(f"{key}={value}" for key, value in hidden.items())
        note(
            f"This model has {listing}, which weights don't reveal. spandrel assumes otherwise, "
            "so chaiNNer and ComfyUI will give another image; in a trainer, set the same"
        )
    return Written(path, architecture, difference, hidden)


@torch.no_grad()
def _image(net: Any) -> Tensor:
    with seeded(0), evaluating(net), attnzoo.use_backend("portable"):  # some models draw noise
        image = sample_image(net.in_channels, 32, 48)
        return net(image + 0.1 * torch.rand(image.shape))


def _checked(wanted: Tensor, attempts: Iterable[Attempt]) -> tuple[float, dict[str, Any]]:
    for net, told in attempts:
        difference = (_image(net) - wanted).abs().max().item()
        if difference <= TOLERANCE * max(1, wanted.abs().max().item()):
            return difference, told
    raise ValueError(f"as one, its image differs by {difference:.1e}")


def _opened_again(architecture: str, state: State, settings: dict[str, Any]) -> Iterator[Attempt]:
    """As spandrel opens it, and then with the `settings` that it would not have guessed."""
    kind = spandrel_model.architecture_of(state)
    if kind is None and (converted := official.convert(state)):  # Restormer's package is optional
        yield with_weights(*converted, {}), {}
        return
    if kind is None or kind.id != architecture:
        raise ValueError("spandrel would not recognise it")
    described = spandrel_model.describe(kind, state)
    net = SpandrelModel(described, described.model)
    hidden = {key: value for key, value in settings.items() if net.settings[key] != value}
    yield net, {}
    yield spandrel_model.with_settings(net, described, hidden), hidden


def _serialised(state: State, settings: dict[str, Any], path: Path) -> bytes:
    if path.suffix.lower() == ".safetensors":
        return safetensors.torch.save(state, {SETTINGS_KEY: json.dumps(settings)})
    content = io.BytesIO()
    torch.save({"params": state, SETTINGS_KEY: settings}, content)
    return content.getvalue()


def _host(net: SpandrelModel) -> Layout:
    if blocks := net.blocks():
        raise ValueError(f"its attention was swapped for {attnzoo.spec(blocks[0])['name']}")
    state = {net.file_names.get(name, name): x for name, x in weights_of(net.model).items()}
    return spandrel_model.as_spandrel_names(net.architecture, state), net.settings


def _swinir(net: Any) -> Layout:
    from spandrel.architectures import SwinIR as original

    config, blocks = net.config, _blocks(net, "window")
    sides = {repr(block.window_size) for block in blocks}
    window: Any = blocks[0].window_size
    heads = [{layer.attn.num_heads for layer in group.layers} for group in net.groups]
    restores = config["image_skip"] and (net.scale, config["upsampler"]) == (1, "direct")
    for fits, reason in (
        (len(sides) == 1 and isinstance(window, int), "its windows are not all the same square"),
        (all(block.bias is not None for block in blocks), "a layer has no bias table"),
        (all(len(each) == 1 for each in heads), "the layers of a group have different heads"),
        (config["feed_forward"] == "mlp", f"its feed_forward is {config['feed_forward']}"),
        (restores or not config["image_skip"], "it enlarges with image_skip"),
    ):
        if not fits:
            raise ValueError(reason)
    upsampler = "" if restores else _UPSAMPLERS[config["upsampler"]]
    with spandrel_model.quiet():
        theirs = original.SwinIR(
            img_size=window * max(2, math.ceil(_TRAINING_SIDE / window)),
            in_chans=net.in_channels,
            embed_dim=net.dim,
            depths=list(config["depths"]),
            num_heads=[each.pop() for each in heads],
            window_size=window,
            mlp_ratio=config["mlp_ratio"],
            upscale=net.scale,
            upsampler=upsampler,
            resi_connection="3conv" if config["bottleneck"] else "1conv",
        )
    # Its indices and masks are in its files, and only its own code makes them.
    state = dict(theirs.named_buffers()) | official.to_swinir(weights_of(net), upsampler)
    return state, {"img_range": net.img_range, "mean": spandrel_model.mean_as_list(net.mean)}


def _restormer(net: Restormer) -> Layout:
    _blocks(net, "channel")
    if len(net.encoders) != 4:
        raise ValueError(f"it has {len(net.encoders)} levels, not 4")
    return official.to_restormer(weights_of(net)), {}


def _blocks(net: Any, kind: str) -> list[Any]:
    for block in net.config["attention"]:
        if block["name"] != kind:
            raise ValueError(f"its attention is {block['name']}, not {kind}")
    return net.blocks()


_LAYOUTS: dict[type, Callable[[Any], Layout]] = {
    SpandrelModel: _host,
    SwinIR: _swinir,
    Restormer: _restormer,
}
