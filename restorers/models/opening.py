"""From whatever a user gives as a model to a module and its description."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

import attnzoo
from attnzoo.registry import OURS, find, gives_way
from attnzoo.suggest import unknown
from restorers.acceleration import uncompiled, unoptimized
from restorers.configs.fields import Names, Source
from restorers.configs.options import file_with_options
from restorers.configs.reading import checked
from restorers.models import PRESETS
from restorers.models.base import HALF_PRECISION
from restorers.models.baselines import BICUBIC, IDENTITY, Bicubic, Identity
from restorers.models.checkpoint import load
from restorers.models.spandrel_model import SpandrelModel
from restorers.shipped import MODELS
from restorers.tasks import Task
from restorers.tasks.config import TaskConfig
from restorers.terminal import note
from restorers.user_blocks import is_reference

Kind = Literal["block", "preset", "model"]


@dataclass(frozen=True)
class ModelDescriptor:
    """A module from (B, C, H, W) images to images, and what is known of it.

    Args:
        net: The module, without what `torch.compile` and `optimize` put around it.
        scale: How many times larger its output is.
        in_channels: None if it doesn't say.
        out_channels: None for as many as it is given.
        multiple: It pads an image's sides to a multiple of this.
        trained_for: The config keys of its task; empty if it doesn't say.
        minimum: It pads a shorter side to this.
        square: Whether it pads an image to a square.
        half_precision: The 16-bit types in which it can run.
    """

    net: nn.Module
    scale: int
    in_channels: int | None
    out_channels: int | None
    multiple: int
    trained_for: Mapping[str, Any]
    minimum: int = 1
    square: bool = False
    half_precision: frozenset[torch.dtype] = HALF_PRECISION

    @property
    def task(self) -> Task | None:
        if not self.trained_for:
            return None
        return checked(TaskConfig, self.trained_for).task_for(self.scale, self.in_channels)

    @property
    def weights(self) -> Sequence[Tensor]:
        """Its floating-point parameters, or else such buffers."""
        parameters = [x for x in self.net.parameters() if x.is_floating_point()]
        return parameters or [x for x in self.net.buffers() if x.is_floating_point()]

    def to(
        self, device: torch.device, dtype: torch.dtype = torch.float32, copy: bool = False
    ) -> Self:
        """The module is never changed: it is copied if it has to be moved or cast."""
        device = torch.empty(0, device=device).device  # which gives "cuda" its index
        if copy or any((x.device, x.dtype) != (device, dtype) for x in self.weights):
            return replace(self, net=deepcopy(self.net).to(device, dtype))
        return self


def open_model(
    model: ModelDescriptor | nn.Module | Source,
    scale: int | None = None,
    blocks: Names = None,
    default_scale: int | None = None,
    **options: Any,
) -> ModelDescriptor:
    """The one place that asks a module about itself.

    Args:
        model: A module, anything that `load` opens, "bicubic" or "identity".
        scale: Needed for bicubic and for a module without a `scale`; for others it is checked.
        blocks: As for `load`.
        default_scale: Assumed if neither `scale` nor the module gives one.
        **options: As for `load`.
    """
    if isinstance(model, ModelDescriptor):
        return model
    net = _module(model, scale, blocks, options)
    own_scale = getattr(net, "scale", scale or default_scale)
    if own_scale is None:
        raise ValueError("the model has no `scale` attribute: pass scale=")
    if scale not in (None, own_scale):
        raise ValueError(f"the model upscales by {own_scale}, not by {scale}")
    described = ModelDescriptor(
        net,
        own_scale,
        in_channels=getattr(net, "in_channels", None),
        out_channels=getattr(net, "out_channels", None),
        multiple=getattr(net, "multiple", 1),
        trained_for=getattr(net, "trained_for", None) or {},
    )
    if not isinstance(net, SpandrelModel):
        return described
    return replace(
        described,
        minimum=max(net.sizes.minimum, 1),
        square=net.sizes.square,
        half_precision=net.half_precision,
    )


def _module(model: Any, scale: int | None, blocks: Any, options: dict[str, Any]) -> nn.Module:
    if not isinstance(model, nn.Module | str | PathLike):
        raise TypeError(
            f"the model must be a torch.nn.Module or a path, not a {type(model).__name__}. "
            "From spandrel's loader, pass its `.model`"
        )
    name = "" if isinstance(model, nn.Module) else str(model).lower()
    if not isinstance(model, nn.Module) and name not in (BICUBIC, IDENTITY):
        return load(model, blocks=blocks, **options)
    if options:
        raise ValueError(f"a model that is already built takes no options: {', '.join(options)}")
    if name == BICUBIC:
        if scale is None:
            raise ValueError("bicubic needs a scale, such as --scale 4")
        return Bicubic(scale)
    if name == IDENTITY:
        if scale not in (None, 1):
            raise ValueError(f"identity keeps the size: for a scale of {scale}, use bicubic")
        return Identity()
    return unoptimized(uncompiled(model))


def kind_of(model: object) -> Kind:
    """What a name stands for. A `Path` is a model's, even if it reads like a block or a preset."""
    blocks = [key for each in attnzoo.names() for key in (each, *attnzoo.info(each).aliases)]
    if isinstance(model, str) and model.lower() in PRESETS:
        return "preset"
    if isinstance(model, str) and gives_way(model) and _holds_weights(Path(model)):
        note(f"Opening ./{model}. For the block, write {OURS}{model}")
        return "model"
    if isinstance(model, str) and (is_reference(model) or find(model)):
        return "block"
    if isinstance(model, str | PathLike):
        name = file_with_options(model)[0]
        named = name.lower() in (*MODELS, BICUBIC, IDENTITY)
        if not (named or Path(name).expanduser().exists()):
            raise unknown("block, preset or checkpoint", name, [*blocks, *PRESETS, *MODELS])
    return "model"


def _holds_weights(path: Path) -> bool:
    return path.is_file() or any(path.rglob("*.safetensors"))
