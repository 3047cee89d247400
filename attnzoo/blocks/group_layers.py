"""GE-ViT's two layers. A lifted map is (B, H, W, orientations, dim)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..dispatch.fusable import fusable
from ..ops.box import Box
from ..ops.group import group_attention, lifting_attention, literal_attention
from ..ops.orientations import GROUPS, Orientations
from ..suggest import unknown
from .base import head_count, positive, switch
from .qkv import swin_linear

ENCODINGS, FORMS = ("gevit", "gsa"), ("tied", "literal")


class OrientedWindows(nn.Module):
    """Attention on given q, k and v, with a position term that turns with the output.

    Without an `encoding` it lifts: its inputs have no orientations yet.
    """

    cells: Tensor
    slots: Tensor

    def __init__(
        self, dim: int, heads: int, group: str, window_size: int, form: str, encoding: str | None
    ) -> None:
        super().__init__()
        for option, value, known in (("group", group, tuple(GROUPS)), ("form", form, FORMS)):
            if value not in known:
                raise unknown(option, str(value), known)
        self.box = Box.around(positive("window_size", window_size))
        self.box.check()
        self.dim, self.heads, self.scale = dim, heads, (dim // heads) ** -0.5
        self.literal, self.lifts, self.group = form == "literal", encoding is None, GROUPS[group]
        slots, side = _slots(self.group, encoding), 2 * window_size - 1
        sides = (slots.shape[2], side, side)
        # Only this term tells orientations apart: at Swin's 0.02 they would start as copies.
        self.position = nn.Parameter(
            torch.randn((*sides, dim) if self.literal else (heads, *sides))
        )
        if not (self.literal or self.lifts):
            output = torch.arange(len(slots), device="cpu")[:, None]
            slots = slots[output, output, (output + output.T) % len(slots)]
        cells, device = self.group.cells(side)[self.group.inverses()], self.position.device
        self.register_buffer("cells", cells.to(device), persistent=False)
        self.register_buffer("slots", slots.to(device), persistent=False)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, qkv: nn.Linear) -> Tensor:
        """`qkv` made the three. The literal form puts its position term through it too."""
        if self.literal:
            position = F.linear(self.position, qkv.weight[self.dim : 2 * self.dim])
            q, k, v = (x[:, :, :, None] if self.lifts else x for x in (q, k, v))
            position = position.unflatten(3, (self.heads, -1))
            return literal_attention(q, k, v, position, self.cells, self.slots, self.scale)
        count = len(self.cells)
        places = self.slots.view(count, -1, 1) * self.cells.shape[1] + self.cells[:, None]
        tables = self.position.flatten(1).expand(count, -1, -1)
        biases = tables.gather(2, places.flatten(1)[:, None].expand_as(tables))
        biases = biases.unflatten(2, self.position.shape[1:]).movedim(2, 0)
        if self.lifts:
            return lifting_attention(q, k, v, biases[0], self.scale)
        return group_attention(q, k, v, biases, self.scale)

    def macs(self, height: int, width: int) -> int:
        outputs = len(self.group)
        inputs = 1 if self.lifts else outputs
        if not self.literal:
            each = 2 * outputs * inputs * self.box.keys_per_query(height, width)
            return height * width * self.dim * each
        places = self.position.numel() // self.dim
        each = inputs * ((inputs + outputs) * self.box.rows.window**2 + places)
        return (height * width * each + places * self.dim) * self.dim


def _slots(group: Orientations, encoding: str | None) -> Tensor:
    """[h, h̃, ĥ] is h⁻¹·e(h̃, ĥ), for the orientations of an output, a query and a key."""
    times, inverse = group.products(), group.inverses()
    if encoding is None:
        return times.new_zeros(len(group), 1, 1)
    query = torch.arange(len(group), device="cpu")[:, None]
    pair = times[times[query, inverse], query] if encoding == "gevit" else times[inverse]
    return times[inverse[:, None, None], pair]


class LiftingLayer(nn.Module):
    """(B, H, W, dim) to a lifted map: one sliding attention for each orientation.

    Args:
        dim, num_heads, group, window_size, form: As for `GroupAttention`.
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        group: str = "d4",
        window_size: int = 7,
        form: str = "tied",
    ) -> None:
        super().__init__()
        self.dim, self.num_heads = positive("dim", dim), head_count(dim, num_heads)
        self.qkv, self.proj = swin_linear(dim, 3 * dim), swin_linear(dim, dim)
        self.windows = OrientedWindows(dim, self.num_heads, group, window_size, form, None)
        self.group = self.windows.group

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.shape[3] != self.dim:
            raise ValueError(f"expected (B, H, W, {self.dim}), but got {tuple(x.shape)}")
        qkv = self.qkv(x).unflatten(3, (3, self.num_heads, self.dim // self.num_heads))
        return self.proj(self.windows(*qkv.unbind(3), self.qkv).flatten(4))

    def macs(self, height: int, width: int) -> int:
        projections = height * width * (3 + len(self.group)) * self.dim**2
        return projections + self.windows.macs(height, width)


class GroupLayer(nn.Module):
    """A lifted map to a lifted map.

    Args:
        dim, num_heads, group, window_size, form, encoding: As for `GroupAttention`.
        project: Whether the last projection is there.
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        group: str = "d4",
        window_size: int = 7,
        form: str = "tied",
        encoding: str = "gevit",
        project: bool = True,
    ) -> None:
        super().__init__()
        if encoding not in ENCODINGS:
            raise unknown("encoding", str(encoding), ENCODINGS)
        self.dim, self.num_heads = positive("dim", dim), head_count(dim, num_heads)
        self.qkv = swin_linear(dim, 3 * dim)
        self.proj = swin_linear(dim, dim) if switch("project", project) else None
        self.windows = OrientedWindows(dim, self.num_heads, group, window_size, form, encoding)
        self.group = self.windows.group

    @fusable
    def forward(self, x: Tensor) -> Tensor:
        count, size = len(self.group), self.dim // self.num_heads
        if x.shape[3:] != (count, self.dim):
            raise ValueError(
                f"expected a lifted map, (B, H, W, {count}, {self.dim}), but got {tuple(x.shape)}"
            )
        q, k, v = self.qkv(x).unflatten(4, (3, self.num_heads, size)).unbind(4)
        out = self.windows(q, k, v, self.qkv).flatten(4)
        return out if self.proj is None else self.proj(out)

    def macs(self, height: int, width: int) -> int:
        matrices = len(self.group) * (3 if self.proj is None else 4)
        return height * width * matrices * self.dim**2 + self.windows.macs(height, width)
