"""How the attention kernels cut a map into tiles of 8×8 tokens, and score one against another.

Nothing is rolled, padded, partitioned or unfolded. A sliding tile visits the tiles that start at
its first visible key. Fixed windows are grouped in *cells*, of one window or of as many as fit in
a tile, and a tile visits those of its own cell.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .runtime import INTERPRETED, Constants, dot, load_rows, store_rows

MASKED = tl.constexpr(-1e30)
NO_PEAK = tl.constexpr(-1e20)  # above any masked logit, so a fully masked tile adds nothing


@dataclass(frozen=True)
class BoxPlan(Constants):
    """All that a kernel is compiled for. The map's size is no part of it."""

    window: int
    sliding: bool
    offset: int
    dilation: int
    heads: int
    dim: int
    block: int
    q_spacing: int
    k_spacing: int
    v_spacing: int

    @property
    def cell(self) -> int:
        return 8 if self.sliding else self.window * max(8 // self.window, 1)

    @property
    def cell_tiles(self) -> int:
        return -(-self.cell // 8)

    @property
    def span(self) -> int:
        """How many key tiles a query tile visits along one axis."""
        return -(-(self.window + 7) // 8) if self.sliding else self.cell_tiles

    @property
    def spare_slots(self) -> int:
        """How many tiles further a window reaches when a border pushes it aside."""
        return -(-(self.window // 2) // 8) if self.sliding else 0

    @property
    def slots(self) -> int:
        """In how many positions, 8 steps apart, a key tile can lie from its query tile."""
        return self.span + 2 * self.spare_slots if self.sliding else 2 * self.span - 1

    @property
    def first_slot(self) -> int:
        return -8 * self.spare_slots - self.window // 2 if self.sliding else 8 - 8 * self.span

    @property
    def bias_side(self) -> int:
        """The side of a bias table that has an entry for every pair of lanes, even masked ones."""
        reach = self.window + 14 + 8 * self.spare_slots if self.sliding else 8 * self.span - 1
        return 2 * reach + 1

    def tiles(self, side: int) -> int:
        steps = -(-side // self.dilation)
        return -(-(steps + self.offset) // self.cell) * self.cell_tiles


@triton.jit
def sub_grid(index, head, H, W, P: tl.constexpr):
    """One of an image's dense sub-grids: its first pixel, its place in `Lse`, and its size."""
    y, x = index // P.dilation % P.dilation, index % P.dilation
    image = (index // (P.dilation * P.dilation)).to(tl.int64)
    pixel, lse = (image * H + y) * W + x, ((image * P.heads + head) * H + y) * W + x
    return pixel, lse, tl.cdiv(H - y, P.dilation), tl.cdiv(W - x, P.dilation)


@triton.jit
def place(tile, steps, P: tl.constexpr):
    """Along one axis: a tile's first step, and where the tokens that it may touch end."""
    cell = tile // P.cell_tiles * P.cell - P.offset
    end = steps if P.sliding else tl.minimum(cell + P.cell, steps)
    return cell + tile % P.cell_tiles * 8, end


@triton.jit
def visible(step, steps, INVERSE: tl.constexpr, P: tl.constexpr):
    """The keys [lo, hi) that the query at `step` sees; `INVERSE`, the queries that see a key."""
    if not P.sliding:
        lo = (step + P.offset) // P.window * P.window - P.offset
        hi = lo + P.window
    elif INVERSE:
        lo = tl.where(step < P.window, 0, step - P.window // 2)
        hi = tl.where(step >= steps - P.window, steps, step + P.window // 2 + 1)
    else:
        lo = tl.maximum(tl.minimum(step - P.window // 2, steps - P.window), 0)
        hi = lo + P.window
    return tl.maximum(lo, 0), tl.minimum(hi, steps)


@triton.jit
def partners(tile, steps, INVERSE: tl.constexpr, P: tl.constexpr):
    """Along one axis: the first step of the tiles that `tile` visits, and how many they are."""
    if P.sliding:
        first, _ = visible(tile * 8, steps, INVERSE, P)
        _, end = visible(tile * 8 + 7, steps, INVERSE, P)
        count = tl.cdiv(end - first, 8)
    elif P.span == 1:
        first, count = tile * P.cell - P.offset, 1
    else:
        own, end = place(tile, steps, P)
        first = own - tile % P.span * 8
        first += tl.maximum(-first, 0) // 8 * 8
        count = tl.where((own >= first) & (own < end), tl.cdiv(end - first, 8), 0)
    return first, count


@triton.jit
def next_partner(y, x, left, across):
    """The tile after (y, x), in reading order."""
    wrap = x + 8 == left + across * 8
    return tl.where(wrap, y + 8, y), tl.where(wrap, left, x + 8)


@triton.jit
def tokens(y, x, y_end, x_end, W, P: tl.constexpr, ANYWHERE: tl.constexpr = False):
    """The tile at steps (y, x): its first pixel, and its tokens' pixels from there and validity."""
    lane = tl.arange(0, 64)
    row, column = lane // 8, lane % 8
    valid = (row < y_end - y) & (column < x_end - x)
    if ANYWHERE or P.offset > 0:
        valid &= (row >= -y) & (column >= -x)
    return (y.to(tl.int64) * W + x) * P.dilation, (row * W + column) * P.dilation, valid


@triton.jit
def load_tile(X, origin, head, tile, SPACING: tl.constexpr, P: tl.constexpr):
    first, pixels, valid = tile
    X += (origin + first) * SPACING + head * P.dim
    return load_rows(X, pixels * SPACING, valid, 0, P.dim, P.block)


@triton.jit
def store_tile(X, origin, head, tile, SPACING: tl.constexpr, P: tl.constexpr, value):
    first, pixels, valid = tile
    X += (origin + first) * SPACING + head * P.dim
    store_rows(X, pixels * SPACING, valid, 0, P.dim, value)


@triton.jit
def load_statistic(X, origin, tile):
    first, pixels, valid = tile
    return tl.load(X + origin + first + pixels, valid, other=0.0)


@triton.jit
def store_statistic(X, origin, tile, value, SPACING: tl.constexpr = 1):
    first, pixels, valid = tile
    tl.store(X + (origin + first + pixels) * SPACING, value, valid)


@triton.jit
def spans(y, x, h, w, INVERSE: tl.constexpr, P: tl.constexpr):
    """The box that each token of the tile at (y, x) sees."""
    lane = tl.arange(0, 64)[:, None]
    y_lo, y_hi = visible(y + lane // 8, h, INVERSE, P)
    x_lo, x_hi = visible(x + lane % 8, w, INVERSE, P)
    return y_lo, y_hi, x_lo, x_hi


@triton.jit
def masked_products(a, b, box, y, x):
    """a·b, where `b` is the tile at (y, x). The mask is a term for rows plus one for columns."""
    y_lo, y_hi, x_lo, x_hi = box
    lane = tl.arange(0, 64)[None, :]
    above, below = tl.maximum(y_lo - y, 0), tl.maximum(y + 8 - y_hi, 0)
    rows_seen = (255 << tl.minimum(above, 8)) & (255 >> tl.minimum(below, 8))
    by_row = tl.where(rows_seen & (1 << lane // 8) != 0, 0.0, MASKED)
    by_column = tl.where((x + lane % 8 >= x_lo) & (x + lane % 8 < x_hi), 0.0, MASKED)
    return dot(a, tl.trans(b), by_row + by_column)


@triton.jit
def tile_bias(Bias, head, dy, dx, INVERSE: tl.constexpr, P: tl.constexpr):
    """The (64, 64) bias between a query tile and a key tile that starts (dy, dx) before it."""
    row, column = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    # Split as a tensor core spreads a tile: the second part is a constant in each register.
    by_thread = row // 16 * (2 * P.bias_side) + row % 8 - (column & 6)
    by_register = (row // 8 % 2 - column // 8) * P.bias_side - column % 2
    SIGN: tl.constexpr = -1 if INVERSE else 1
    centre = (head * P.bias_side + P.bias_side // 2 + dy) * P.bias_side + P.bias_side // 2 + dx
    entry = Bias + (centre + SIGN * by_thread) + (SIGN * by_register).to(tl.int64)
    if INTERPRETED:
        bias = tl.load(entry)
    else:
        # `tl.load` would stage this through shared memory. The table stays in L1 instead.
        bias = tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=r,l", [entry.to(tl.int64)], tl.float32, True, 1
        )
    return bias
