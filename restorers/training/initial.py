"""Starting a run from trained weights, with another attention if asked."""

import copy
import hashlib
from collections.abc import Mapping
from typing import Any

import torch

import attnzoo
from attnzoo.registry import Spec
from restorers.configs.fields import Names
from restorers.models import Restorer
from restorers.models.checkpoint import load
from restorers.models.layers import Layer, each_layer
from restorers.models.limits import swap_within_limits
from restorers.models.spandrel_model import SpandrelModel


class InitialWeights:
    """Read once, so that the file may move or change while the run goes on.

    Of `model`, `attention` is swapped in, and the other options go to `load`.
    """

    def __init__(self, path: str, model: Mapping[str, Any], blocks: Names) -> None:
        options = dict(model)
        preset, self._attention = options.pop("preset", None), options.pop("attention", None)
        self._net = load(path, blocks=blocks, **options)
        config = self._net.config
        self.preset: str = config.get("architecture", config["preset"]).lower()
        if preset is not None and str(preset).lower() != self.preset:
            raise ValueError(
                f"the config's model is {preset}, but {path} holds {self.preset}: "
                "with `init`, leave the preset out"
            )
        digest = hashlib.sha256()
        for name, value in sorted(self._net.state_dict().items()):
            digest.update(name.encode() + value.flatten().view(torch.uint8).numpy().tobytes())
        self.digest = digest.hexdigest()[:16]
        self.report = ""
        """What the last `build` carried over, and what it began anew."""

    def build(self) -> Restorer:
        """A copy to train. Weights that the new attention adds are drawn from torch's generator."""
        net = copy.deepcopy(self._net).train()
        if self._attention is None:
            return net
        if isinstance(net, SpandrelModel):
            if not isinstance(self._attention, str | Mapping):
                raise ValueError(f"a {net.architecture} takes one attention for all of its layers")
            self.report = str(swap_within_limits(net.model, **_spec(self._attention)))
            attnzoo.accelerate(net.model)  # the convolutions in the swapped layers
            return net
        levels = {name: x.level for name, x in net.named_modules() if isinstance(x, Layer)}
        blocks = each_layer(self._attention, list(levels.values()))
        reports = []
        for block in {repr(block): block for block in blocks}.values():
            layers = [name for name, its in zip(levels, blocks, strict=True) if its == block]
            reports.append(str(swap_within_limits(net, layers=layers, **_spec(block))))
        self.report = "\n".join(reports)
        return net


def _spec(block: Spec) -> Mapping[str, Any]:
    return {"name": block} if isinstance(block, str) else block
