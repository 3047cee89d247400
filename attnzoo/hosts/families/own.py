"""Layers that already hold a registered block: our restorers, and hosts swapped before."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ...blocks import QKVAttention
from ...registry import info, names, spec
from ..adapter import Adapter, HostAttention, add_biases
from ..bridge import Bridge


def _bridge(layer: Any) -> Any:
    return next((part for part in layer.children() if isinstance(part, Bridge)), None)


def _block(layer: Any) -> Any:
    bridge = _bridge(layer)
    return getattr(layer, "attn", None) if bridge is None else bridge.block


class Own(Adapter):
    """A layer that ties its block's weights has `dense_attention` and `check_attention`."""

    looks_for = "our restorers: a registered block, as `attn`"
    without_forward = "it holds one of our blocks already"

    @staticmethod
    def matches(layer: Any) -> bool:
        block = _block(layer)
        return hasattr(block, "dim") and any(type(block) is info(name).cls for name in names())

    def read(self) -> HostAttention:
        tied = hasattr(self.layer, "dense_attention")
        block = self.layer.dense_attention() if tied else _block(self.layer)
        options = spec(block)
        kind = options.pop("name")
        weights = block.state_dict(keep_vars=True)
        host = HostAttention(block.dim, getattr(block, "num_heads", None), kind, weights, options)
        if _bridge(self.layer) and isinstance(block, QKVAttention):
            host.scale = block.scale
        return host

    def place(self) -> Mapping[str, Any]:
        return {"level": getattr(self.layer, "level", 0)}

    def prepare(self, block: nn.Module) -> None:
        if hasattr(self.layer, "check_attention"):
            self.layer.check_attention(block)
        if type(block) is type(old := _block(self.layer)) and _bridge(self.layer):
            add_biases(block, old.state_dict())

    def install(self, block: nn.Module, exact: bool) -> None:
        if bridge := _bridge(self.layer):
            bridge.block = block
        else:
            self.layer.attn = block
