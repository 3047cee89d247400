"""Copies trained weights into a new block, wherever they mean the same."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..blocks import ChannelAttention, PermutedAttention, QKVAttention
from ..registry import BUILT_IN, info
from .adapter import HostAttention
from .report import LayerReport

UNATTENDED = 8.0
"""How far a new offset starts below its head's lowest bias: a 3000th of that one's weight."""
TABLES = ("bias", "coarse_bias")
SHARED_NAMES = ("qkv", "proj", "bias")


@torch.no_grad()
def carry(host: HostAttention, block: nn.Module, report: LayerReport) -> None:
    """Fills `block` from `host`, and records what became of each weight."""
    targets = block.state_dict(keep_vars=True)
    regrouped = getattr(block, "num_heads", host.num_heads) != host.num_heads
    for name, target in targets.items():
        source = host.weights.get(name)
        if source is None:
            report.new[name] = "the host has none"
        elif objection := _objection(name, host, block):
            report.new[name] = objection
        elif name in TABLES and _is_table(source) and _is_table(target) and not regrouped:
            dilations = host.options.get("dilation", 1), getattr(block, "dilation", 1)
            _copy(resized_table(source, target.shape[1], *dilations), target, source)
            same = source.shape == target.shape and dilations[0] == dilations[1]
            report.carried[name] = "" if same else "over the offsets that both have"
        elif source.shape != target.shape:
            report.new[name] = "the host's has another shape"
        else:
            _copy(source, target, source)
            split = regrouped and name.startswith("qkv")
            report.carried[name] = "but split into other heads" if split else ""
    unused = [name for name in host.weights if name not in targets] + host.lost
    report.dropped.update(dict.fromkeys(unused, "the block has no place for it"))
    if host.scale and isinstance(block, QKVAttention | PermutedAttention) and not regrouped:
        block.scale = host.scale


def _objection(name: str, host: HostAttention, block: nn.Module) -> str:
    old, new = info(host.kind).cls, type(block)
    if issubclass(old, ChannelAttention) != issubclass(new, ChannelAttention):
        return "only one of the two attends between channels"
    related = issubclass(new, old) or {old, new} <= BUILT_IN
    if not related and name.partition(".")[0] not in SHARED_NAMES:
        return "the host's may mean something else"
    return ""


def _copy(value: Tensor, target: Tensor, source: Tensor) -> None:
    target.copy_(value)
    if isinstance(target, nn.Parameter):
        target.requires_grad_(source.requires_grad)


def _is_table(x: Tensor) -> bool:
    return x.ndim == 3 and x.shape[1] == x.shape[2] and x.shape[1] % 2 == 1


def resized_table(table: Tensor, side: int, old_dilation: int, new_dilation: int) -> Tensor:
    """A table of this `side` that equals `table` at every offset, in pixels, that both have."""
    radius = table.shape[1] // 2
    pixels = (torch.arange(side, device=table.device) - side // 2) * new_dilation
    steps = pixels // old_dilation
    shared = (pixels % old_dilation == 0) & (steps.abs() <= radius)
    index = steps.clamp(-radius, radius) + radius
    values = table[:, index[:, None], index]
    lowest = table.nan_to_num(torch.inf).amin((1, 2), keepdim=True)
    return torch.where(shared[:, None] & shared & ~values.isnan(), values, lowest - UNATTENDED)


def square_table(flat: Tensor, window: tuple[int, int]) -> Tensor:
    """Swin's (offsets, heads) table as (heads, side, side). A rectangle's gaps are NaN."""
    height, width = window
    table = flat.T.reshape(-1, 2 * height - 1, 2 * width - 1)
    rows, columns = max(window) - height, max(window) - width
    return F.pad(table, (columns, columns, rows, rows), value=torch.nan)
