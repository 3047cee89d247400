"""How the attention kernels cut a map into tiles of 64 tokens, and which tiles meet.

Nothing is rolled, padded, partitioned or unfolded. A sliding tile visits the tiles that start at
its first visible key. Fixed windows are tiled in *groups*, of one window or of as many as fit in a
tile, and a tile visits those of its own group and its halo.

A *slot* is one relative position of a query tile and a key tile, so all its pairs share a bias.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property

from ...ops.box import Box, Span
from .runtime import Constants, block_size, cdiv

OBLONG_TILES = ((4, 16), (16, 4))
OBLONG_COST = 1.25  # the kernels were tuned with square tiles, so another shape must clearly win


@dataclass(frozen=True)
class AxisPlan(Constants):
    """One axis, as a tile of queries sees the *other* map, or if `inverse`, as a tile of keys does.

    Sizes are in steps of their own map. A sliding window counts as one cell with a halo.
    """

    span: Span
    tile: int
    inverse: bool = False

    @cached_property
    def sliding(self) -> bool:
        return bool(self.span.sliding)

    @cached_property
    def zero_pad(self) -> bool:
        return bool(self.span.zero_pad) and not self.inverse

    @cached_property
    def paired(self) -> bool:
        return bool(self.span.paired)

    @cached_property
    def dilation(self) -> int:
        return self.span.dilation

    @cached_property
    def keys(self) -> int:
        return self.span.keys

    @cached_property
    def cell(self) -> int:
        return self.span.cell

    @cached_property
    def stride(self) -> int:
        return self.span.key_stride if self.inverse else self.span.query_stride

    @cached_property
    def other_stride(self) -> int:
        return self.span.query_stride if self.inverse else self.span.key_stride

    @cached_property
    def pitch(self) -> int:
        """From one window to the next."""
        return (self.cell if self.sliding else self.span.window) // self.stride

    @cached_property
    def other_pitch(self) -> int:
        return self.pitch * self.stride // self.other_stride

    @cached_property
    def offset(self) -> int:
        """How far the first window starts before the map's edge."""
        return self.span.offset * self.span.query_stride // self.stride

    @cached_property
    def other_offset(self) -> int:
        return self.offset * self.stride // self.other_stride

    @cached_property
    def halo(self) -> int:
        """In keys, whichever map this is."""
        pixels = (self.span.window - self.cell) // 2 if self.sliding else self.span.halo
        return pixels // self.span.key_stride

    @cached_property
    def overlapping(self) -> bool:
        """Whether the tiles that a tile visits are not those of one group."""
        return self.sliding or (self.inverse and self.halo > 0)

    @cached_property
    def windows(self) -> int:
        """How many a group has."""
        return 1 if self.paired else max(self.tile // self.span.window, 1)

    @cached_property
    def group(self) -> int:
        return self.tile if self.sliding else self.windows * self.pitch

    @cached_property
    def other_group(self) -> int:
        return self.windows * self.other_pitch

    @cached_property
    def group_tiles(self) -> int:
        return cdiv(self.group, self.tile)

    @cached_property
    def lead(self) -> int:
        """How far the first tile starts before the edge. Tiles of keys start where a halo does."""
        return 0 if self.sliding else (self.offset + self.halo * self.inverse) % self.group

    @cached_property
    def visits(self) -> int:
        """How many tiles a tile visits; roughly, where they are `overlapping`."""
        own = cdiv(self.tile, self.pitch) if self.sliding else self.windows
        halo = self.halo * self.span.key_stride // self.other_stride
        return cdiv(own * self.other_pitch + 2 * halo, self.tile)

    # From here on, the tile is one of queries. Query tile i and key tile j, counted in their group
    # or sliding map, are j · other_stride - i · stride *apart*, and that numbers the slots. With a
    # paired bias each (i, j) is a slot.

    @cached_property
    def spare_slots(self) -> int:
        """How many tiles further a window reaches when a border pushes it aside."""
        return cdiv(self.halo * self.span.key_stride, self.tile) if self.sliding else 0

    @cached_property
    def least_apart(self) -> int:
        if self.sliding:
            return 1 - self.other_stride - self.spare_slots
        return (1 - self.group_tiles) * self.stride

    @cached_property
    def slots(self) -> int:
        if self.paired:
            return self.group_tiles * self.visits
        if self.sliding:
            pixels = self.tile * self.stride + 2 * self.halo * self.other_stride
            return cdiv(pixels, self.tile) + self.spare_slots - self.least_apart
        return (self.visits - 1) * self.other_stride + 1 - self.least_apart

    @cached_property
    def fullest_slot(self) -> int:
        """The most pairs that a group of fixed windows has in one slot."""
        most = min(cdiv(self.group_tiles, self.other_stride), cdiv(self.visits, self.stride))
        return 1 if self.paired else most

    @cached_property
    def bias_reach(self) -> int:
        """In pixels of the finer map, the furthest that any two lanes are, even masked ones."""
        if not (self.sliding or self.halo):
            queries, keys = self.group_tiles * self.tile, self.visits * self.tile
            return max((queries - 1) * self.stride, (keys - 1) * self.other_stride)
        corners = (self.tile - 1) * (self.cell + 1)
        return self.span.window + self.span.halo + corners + self.tile * self.spare_slots

    @cached_property
    def bias_side(self) -> int:
        return self.span.bias_side

    @cached_property
    def patch(self) -> int:
        """Holds the offsets that one slot has."""
        return block_size(2 * self.tile)

    @cached_property
    def first_patch(self) -> int:
        """The least offset in slot 0, in pixels of the finer map. Each slot takes a tile off it."""
        tiles = self.halo * self.other_stride - self.least_apart * self.tile
        return tiles + self.stride - 1 - (self.tile - 1) * self.other_stride

    def tiles(self, side: int) -> int:
        """How many cover each sub-grid of a map with this side."""
        return cdiv(cdiv(side, self.dilation) + self.lead, self.group) * self.group_tiles

    def most_pairs(self, tiles: int) -> int:
        """How many of these query tiles have a partner in the fullest slot."""
        if self.sliding:
            return cdiv(tiles, self.other_stride)
        return tiles // self.group_tiles * self.fullest_slot


@dataclass(frozen=True)
class Layout(Constants):
    """A map in memory: a head's channels, the distance between pixels, and the first channel."""

    dim: int
    spacing: int
    first: int = 0

    @cached_property
    def block(self) -> int:
        return block_size(self.dim)


@dataclass(frozen=True)
class BoxPlan(Constants):
    """All that a kernel is compiled for. The map's size is no part of it, but for `vast`."""

    y: AxisPlan
    x: AxisPlan
    heads: int
    q: Layout
    k: Layout
    v: Layout
    out: Layout
    dq: Layout
    dk: Layout
    dv: Layout
    vast: bool
    """Whether the tokens of one tile may lie 2³¹ elements apart."""

    @cached_property
    def visits(self) -> int:
        return self.y.visits * self.x.visits

    @cached_property
    def one_tile(self) -> bool:
        """Whether each query tile has one key tile, which no other sees."""
        alone = not (self.y.sliding or self.y.halo or self.x.halo)
        return alone and self.y.slots == self.x.slots == 1

    @cached_property
    def patch(self) -> int:
        """The size of a slot's share of the bias's gradient: an entry for each pair, or offset."""
        return 64 * 64 if self.y.paired else self.y.patch * self.x.patch

    @cached_property
    def straddles(self) -> bool:
        """Whether a tile of keys, with one that it visits, can lie in several paired slots."""
        axes = self.y, self.x
        return any(
            a.paired and a.halo and (a.pitch % a.tile or a.other_pitch % a.tile) for a in axes
        )


@cache
def box_plans(
    box: Box, heads: int, q: Layout, k: Layout, v: Layout, packed: bool, vast: bool
) -> tuple[BoxPlan, BoxPlan]:
    """The plan for tiles of queries, and its inverse. Gradients are `packed`, or else dense."""
    dq, dk, dv = (Layout(x.dim, heads * x.dim) for x in (q, k, v))
    out = dv
    if packed:
        dq, dk, dv = (Layout(out.dim, 3 * out.spacing, part * out.spacing) for part in range(3))
    y, x = axis_plans(box)
    plan = BoxPlan(y, x, heads, q, k, v, out, dq, dk, dv, vast)
    return plan, replace(plan, y=replace(y, inverse=True), x=replace(x, inverse=True))


def axis_plans(box: Box) -> tuple[AxisPlan, AxisPlan]:
    """With the shape of tile that makes the fewest visits for each query."""

    def cost(axes: tuple[AxisPlan, AxisPlan]) -> float:
        y, x = (axis.visits * axis.group_tiles / axis.group for axis in axes)
        return y * x * (1 if axes[0].tile == 8 else OBLONG_COST)

    shapes = [(8, 8), *OBLONG_TILES]
    return min(((AxisPlan(box.rows, y), AxisPlan(box.columns, x)) for y, x in shapes), key=cost)
