"""Other authors' models, which spandrel recognises and builds. It is imported only for them."""

import json
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import attnzoo
from attnzoo.suggest import unknown
from restorers.configs.fields import listed

from .base import Restorer
from .limits import TooLarge
from .official import published_range, unshuffles
from .weight_files import State

SPANDREL = "spandrel"
"""Stands for the preset in such a model's config."""
EXTRA = "spandrel_extra_arches"

_LARGEST_ARGUMENT = 10**5
_ONE_AT_A_TIME = ("DRUNet", "IPT")  # spandrel's call of these takes no batch


class SpandrelModel(Restorer):
    """`model` is the author's own module, with the author's names for its weights.

    It is padded and called as spandrel does it, but it has gradients, and is not clamped.
    """

    def __init__(self, described: Any, model: Any) -> None:
        super().__init__(described.input_channels, described.scale)
        self.model, self.out_channels = model, described.output_channels
        self.architecture: str = described.architecture.id
        self.sizes = described.size_requirements
        if getattr(model, "start_unshuffle", 1) > 1:  # spandrel's multiple forgets the windows
            multiple = model.start_unshuffle * model.window_size
            self.sizes = type(self.sizes)(self.sizes.minimum, multiple)
        halves = {
            torch.float16: described.supports_half,
            torch.bfloat16: described.supports_bfloat16,
        }
        self.half_precision = frozenset(dtype for dtype in halves if halves[dtype])
        self.call = described._call_fn  # the public call is in inference mode
        self.network = type(model).__name__
        self.file_names: dict[str, str] = {}
        """The names in the file, of the weights that spandrel renamed."""

    @property
    def multiple(self) -> int:
        return self.sizes.multiple_of

    def padded(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        right, below = self.sizes.get_padding(width, height)
        if not (right or below):
            return image.clone(
                memory_format=torch.contiguous_format
            )  # some write to it, or view it
        across, down = min(right, width - 1), min(below, height - 1)
        image = F.pad(image.contiguous(), (0, across, 0, down), "reflect")
        return F.pad(image, (0, right - across, 0, below - down), "replicate")

    def restore(self, image: Tensor) -> Tensor:
        mixes = torch.bfloat16 in self.half_precision
        with nullcontext() if mixes else torch.autocast(image.device.type, enabled=False):
            if self.architecture in _ONE_AT_A_TIME or getattr(self.model, "mode", "") == "FDnCNN":
                return torch.cat([self.call(self.model, one) for one in image.split(1)])
            try:
                return self.call(self.model, image)
            except ValueError as error:
                if "more than 1 value per channel" not in str(error):
                    raise
                raise ValueError(
                    f"the batch norms of a {self.architecture} train on two images or more at a "
                    "time: batch_size must be at least twice accumulate times the processes"
                ) from error

    def swapped(self) -> dict[str, nn.Module]:
        """The blocks that `attnzoo.swap` put in, by their names in `model`."""
        kinds = {attnzoo.info(name).cls for name in attnzoo.names()}
        found: dict[str, nn.Module] = {}
        for name, part in self.model.named_modules():
            is_block = type(part) in kinds and hasattr(part, "dim")
            if is_block and not any(name.startswith(f"{outer}.") for outer in found):
                found[name] = part
        return found

    def blocks(self) -> list[nn.Module]:
        return list(self.swapped().values())

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments of the model's class that JSON can hold, and its `mean` if it has one."""
        settings = _plain(self.model.hyperparameters)
        mean = vars(self.model).get("mean")
        if isinstance(mean, Tensor):
            settings.pop("rgb_mean", None)
            settings["mean"] = mean_as_list(mean)
        return settings

    @property
    def config(self) -> dict[str, Any]:
        return {
            "preset": SPANDREL,
            "architecture": self.architecture,
            "network": self.network,
            "settings": self.settings,
            "file_names": self.file_names,
            "layers": list(self.swapped()),
            "attention": [attnzoo.spec(block) for block in self.blocks()],
        }

    def macs(self, height: int, width: int) -> int:
        like = next(self.parameters())
        return attnzoo.macs(self, like.new_zeros(1, self.in_channels, height, width))


def mean_as_list(mean: Tensor) -> list[float]:
    """As the decimals that were written, which float32 only comes near."""
    return [round(x, 6) for x in mean.flatten().tolist()]


@cache
def _registry() -> Any:
    with quiet():
        import spandrel

        registry = spandrel.MAIN_REGISTRY.copy()
        if find_spec(EXTRA):  # its licences forbid commercial use, so the user installs it
            from spandrel_extra_arches import EXTRA_REGISTRY

            registry.add(*EXTRA_REGISTRY, ignore_duplicates=True)
    return registry


@contextmanager
def quiet() -> Iterator[None]:
    """No user can mend what these classes warn of, such as their deprecated calls."""
    with warnings.catch_warnings(action="ignore"):
        yield


def architecture_of(state: State) -> Any:
    """spandrel's `Architecture` for these weights, or None."""
    supported = _registry().architectures("detection")
    return next((each.architecture for each in supported if each.detect(state)), None)


def describe(architecture: Any, state: State) -> Any:
    """spandrel's descriptor, whose model has these weights and the settings that it assumes."""
    from spandrel import ImageModelDescriptor

    with quiet():
        described = architecture.load(as_spandrel_names(architecture.id, state))
    if not isinstance(described, ImageModelDescriptor):
        raise ValueError(f"{architecture.name} is for inpainting, which needs a mask")
    return described


def as_spandrel_names(architecture: str, state: State) -> State:
    """It knows a SwinIR's pixel unshuffle only as a layer, which its own class doesn't have."""
    if architecture == "SwinIR" and unshuffles(state):
        return {name.replace("conv_first.", "conv_first.1."): x for name, x in state.items()}
    return dict(state)


def from_state(
    architecture: Any, state: State, stated: Mapping[str, Any], options: Mapping[str, Any]
) -> SpandrelModel:
    """`options` override what the file has `stated`, and that overrides what spandrel assumes."""
    described = describe(architecture, state)
    net = SpandrelModel(described, described.model)
    assumed = net.settings
    settings = {key: value for key, value in stated.items() if key in assumed}
    if architecture.id in ("SwinIR", "Swin2SR"):
        settings.setdefault("img_range", published_range(assumed["window_size"], net.scale))
    net = with_settings(net, described, settings | _own_options(net, options))
    net.file_names = _renamed(net.model.state_dict(), as_spandrel_names(architecture.id, state))
    return net


def _own_options(net: SpandrelModel, options: Mapping[str, Any]) -> dict[str, Any]:
    """A config may repeat the scale and the channels, in our words."""
    options = dict(options)
    for key, value in {"scale": net.scale, "in_channels": net.in_channels}.items():
        if options.pop(key, value) != value:
            raise ValueError(f"the {key} of this {net.architecture} is {value}")
    if "attention" in options:
        raise ValueError("for another attention, load it as it is, then call attnzoo.swap")
    return options


def with_settings(net: SpandrelModel, described: Any, settings: Mapping[str, Any]) -> SpandrelModel:
    assumed = net.settings
    for key in settings.keys() - assumed.keys():
        raise unknown(f"{net.architecture} option", key, assumed)
    changed = {key: value for key, value in settings.items() if value != assumed[key]}
    mean = changed.pop("mean", None)
    if changed:
        model = _construct(type(net.model), net.model.hyperparameters | changed)
        with quiet():
            model.load_state_dict(net.model.state_dict())
        net = SpandrelModel(described, model)
    if mean is not None:
        numbers = all(isinstance(x, int | float) for x in listed(mean))
        if not numbers or len(listed(mean)) not in (1, net.in_channels):
            raise ValueError(f"mean must be a number, or one for each channel, not {mean!r}")
        net.model.mean = torch.tensor(mean, dtype=torch.float32).view(1, -1, 1, 1)
    return net


def _construct(network: Any, arguments: Mapping[str, Any]) -> Any:
    for key, value in arguments.items():
        if any(isinstance(x, int | float) and abs(x) > _LARGEST_ARGUMENT for x in listed(value)):
            raise TooLarge(f"{key} is more than the limit of {_LARGEST_ARGUMENT:,}")
    with quiet():
        return network(**arguments)


def _renamed(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> dict[str, str]:
    """spandrel doesn't say how it renamed a file's weights, as Real-ESRGAN's, so values tell."""
    unmatched: dict[Any, list[str]] = {}

    def signature(x: Tensor) -> Any:
        return x.shape, *x.flatten()[:8].float().tolist()

    for name in theirs:
        if name not in ours:
            unmatched.setdefault(signature(theirs[name]), []).append(name)
    return {
        name: names.pop(0)
        for name, value in ours.items()
        if name not in theirs and not value.is_meta and (names := unmatched.get(signature(value)))
    }


def rebuild(
    *,
    architecture: str,
    network: str,
    settings: Mapping[str, Any],
    file_names: Mapping[str, str],
    layers: Sequence[str],
    attention: Sequence[Mapping[str, Any]],
    **options: Any,
) -> SpandrelModel:
    """The model that has this `config`, with random weights."""
    if architecture not in _registry():
        raise ValueError(f"it is a {architecture}, which needs {EXTRA} or a later spandrel")
    kind = _registry()[architecture].architecture
    classes = {
        value.__name__: value
        for value in vars(sys.modules[type(kind).__module__]).values()
        if isinstance(value, type) and issubclass(value, nn.Module)
    }
    if network not in classes:
        raise unknown(f"{architecture} network", network, classes)
    # Only its weights make spandrel describe a model, and a swap has removed some of them.
    blank = _construct(classes[network], {k: v for k, v in settings.items() if k != "mean"})
    described = describe(kind, blank.state_dict())
    net = SpandrelModel(described, described.model)
    net = with_settings(net, described, {**settings, **_own_options(net, options)})
    net.file_names = {str(ours): str(theirs) for ours, theirs in file_names.items()}
    places = dict(zip(layers, attention, strict=True))
    for block in {repr(block): block for block in attention}.values():
        names = [name for name in places if places[name] == block]
        with quiet():
            attnzoo.swap(net.model, layers=_holding(names), **block)
        # The author's code stays where it is of that kind, so another block must have been there.
        if left := set(names) - net.swapped().keys():
            attnzoo.swap(net.model, "global", layers=_holding(left))
            attnzoo.swap(net.model, layers=_holding(left), **block)
    return net


def _holding(blocks: Collection[str]) -> Callable[[str], bool]:
    return lambda layer: any(name.startswith(f"{layer}.") for name in blocks)


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    plain = {}
    for key, value in values.items():
        with suppress(TypeError):  # a class, such as the norm's
            plain[key] = json.loads(json.dumps(value))
    return plain
