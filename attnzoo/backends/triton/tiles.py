"""How the attention kernels find, load and score tiles. `P` is a `BoxPlan`, and `A` one axis's.

A GPU rounds `//` towards zero, so these kernels divide nothing negative unless it divides exactly.
"""

import triton
import triton.language as tl

from .runtime import dot, load_rows, store_rows

MASKED = tl.constexpr(-1e30)
NO_PEAK = tl.constexpr(-1e20)  # above any masked logit, so a fully masked tile adds nothing


@triton.jit
def other_side(side, A: tl.constexpr):
    """The side of the other map, from that of the tile's own."""
    return side * A.stride // A.other_stride


@triton.jit
def sub_grid(index, head, H, W, P: tl.constexpr):
    """One of an image's dense sub-grids: its first pixel, its place in `Lse`, and its size."""
    y, x = index // P.x.dilation % P.y.dilation, index % P.x.dilation
    image = (index // (P.y.dilation * P.x.dilation)).to(tl.int64)
    pixel, lse = (image * H + y) * W + x, ((image * P.heads + head) * H + y) * W + x
    return pixel, lse, tl.cdiv(H - y, P.y.dilation), tl.cdiv(W - x, P.x.dilation)


@triton.jit
def place(tile, steps, A: tl.constexpr):
    """A tile's first step, and where its group ends."""
    group = tile // A.group_tiles * A.group - A.lead
    end = steps if A.sliding else tl.minimum(group + A.group, steps)
    return group + tile % A.group_tiles * A.tile, end


@triton.jit
def group_partners(tile, other_steps, A: tl.constexpr):
    """The steps [lo, hi) of the other map that a tile's group sees, and where those on it end."""
    lo = tile // A.group_tiles * A.other_group - (A.other_offset + A.halo)
    hi = lo + (A.other_group + 2 * A.halo)
    return lo, hi, other_steps if A.sliding else tl.minimum(hi, other_steps)


@triton.jit
def run_of(step, steps, other_steps, A: tl.constexpr):
    """The keys [lo, hi) of the query at `step`, or the queries of a key. It may leave the map."""
    if A.sliding and A.inverse:
        own, HALF = step // A.pitch * A.other_pitch, A.halo // A.pitch * A.other_pitch
        lo = tl.where(step < A.keys, 0, own - HALF)
        hi = tl.where(step >= steps - A.keys, other_steps, own + (HALF + A.other_pitch))
    elif A.sliding:
        lo = step // A.pitch * A.other_pitch - A.halo
        lo = tl.maximum(tl.minimum(lo, other_steps - A.keys), 0)
        hi = lo + A.keys
    elif A.overlapping:
        lo = tl.maximum(step + (A.offset - A.halo), 0) // A.pitch * A.other_pitch - A.other_offset
        hi = ((step + (A.offset + A.halo)) // A.pitch + 1) * A.other_pitch - A.other_offset
    else:
        lo = (step + A.offset) // A.pitch * A.other_pitch - (A.other_offset + A.halo)
        hi = lo + (A.other_pitch + 2 * A.halo)
    return lo, hi


@triton.jit
def visible(step, steps, other_steps, A: tl.constexpr):
    """The part of `run_of` that takes part in the softmax."""
    lo, hi = run_of(step, steps, other_steps, A)
    if not A.zero_pad:
        lo, hi = tl.maximum(lo, 0), tl.minimum(hi, other_steps)
    return lo, hi


@triton.jit
def partners(tile, steps, other_steps, A: tl.constexpr):
    """The tiles that `tile` visits: their first step, how many they are, and where they end."""
    own, own_end = place(tile, steps, A)
    if A.overlapping:
        last = own + (A.tile - 1) if A.sliding else tl.minimum(own + A.tile, own_end) - 1
        first, _ = run_of(own, steps, other_steps, A)
        _, stop = visible(last, steps, other_steps, A)
        end = other_steps if A.sliding else stop
    else:
        first, stop, end = group_partners(tile, other_steps, A)
        stop = stop if A.zero_pad else end
    if A.sliding:
        first = tl.maximum(first, 0)
        count = tl.cdiv(stop - first, A.tile)
    elif A.visits == 1 and not A.overlapping:
        count = 1
    else:
        if not A.zero_pad:
            first += tl.maximum(-first, 0) // A.tile * A.tile
        on_map = (own > -A.tile) & (own < own_end)
        count = tl.where(on_map, tl.cdiv(tl.maximum(stop - first, 0), A.tile), 0)
    return first, count, end


@triton.jit
def next_partner(y, x, left, across, P: tl.constexpr):
    """The tile after (y, x), in reading order."""
    wrap = x + P.x.tile == left + across * P.x.tile
    return tl.where(wrap, y + P.y.tile, y), tl.where(wrap, left, x + P.x.tile)


@triton.jit
def _tokens(y, x, y_end, x_end, W, OVERHANG: tl.constexpr, P: tl.constexpr):
    lane = tl.arange(0, 64)
    row, column = lane // P.x.tile, lane % P.x.tile
    valid = (row < y_end - y) & (column < x_end - x)
    if OVERHANG:
        valid &= (row >= -y) & (column >= -x)
    down = (W.to(tl.int64) if P.vast else W) * P.y.dilation
    first = y.to(tl.int64) * W * P.y.dilation + x * P.x.dilation
    return first, row * down + column * P.x.dilation, valid


@triton.jit
def own_tokens(y, x, y_end, x_end, W, P: tl.constexpr):
    """The tile at steps (y, x): its first pixel, and its tokens' pixels from there and validity."""
    return _tokens(y, x, y_end, x_end, W, P.y.lead + P.x.lead > 0, P)


@triton.jit
def other_tokens(y, x, y_end, x_end, W, P: tl.constexpr, ANYWHERE: tl.constexpr = False):
    """Likewise on the other map. Of sliding tiles, only those of a slot start `ANYWHERE`."""
    BEFORE: tl.constexpr = P.y.offset + P.x.offset + P.y.halo + P.x.halo > 0
    return _tokens(y, x, y_end, x_end, W, ANYWHERE if P.y.sliding else BEFORE, P)


@triton.jit
def load_tile(X, origin, head, tile, L: tl.constexpr):
    first, pixels, valid = tile
    X += (origin + first) * L.spacing + head * L.dim
    return load_rows(X, pixels * L.spacing, valid, 0, L.dim, L.block)


@triton.jit
def store_tile(X, origin, head, tile, L: tl.constexpr, value):
    first, pixels, valid = tile
    X += (origin + first) * L.spacing + head * L.dim
    store_rows(X + L.first, pixels * L.spacing, valid, 0, L.dim, value)


@triton.jit
def load_statistic(X, origin, tile):
    first, pixels, valid = tile
    return tl.load(X + origin + first + pixels, valid, other=0.0)


@triton.jit
def store_statistic(X, origin, tile, value, SPACING: tl.constexpr = 1):
    first, pixels, valid = tile
    tl.store(X + (origin + first + pixels) * SPACING, value, valid)


@triton.jit
def spans(y, x, h, w, other_h, other_w, P: tl.constexpr):
    """The box that each token of the tile at (y, x) sees."""
    lane = tl.arange(0, 64)[:, None]
    y_lo, y_hi = visible(y + lane // P.x.tile, h, other_h, P.y)
    x_lo, x_hi = visible(x + lane % P.x.tile, w, other_w, P.x)
    return y_lo, y_hi, x_lo, x_hi


@triton.jit
def masked_products(a, b, box, y, x, P: tl.constexpr):
    """a·b, where `b` is the tile at (y, x). The mask is a term for rows plus one for columns."""
    y_lo, y_hi, x_lo, x_hi = box
    lane = tl.arange(0, 64)[None, :]
    ROWS: tl.constexpr = P.y.tile
    ALL: tl.constexpr = 2**ROWS - 1
    above, below = tl.maximum(y_lo - y, 0), tl.maximum(y + ROWS - y_hi, 0)
    rows_seen = (ALL << tl.minimum(above, ROWS)) & (ALL >> tl.minimum(below, ROWS))
    by_row = tl.where(rows_seen & (1 << lane // P.x.tile) != 0, 0.0, MASKED)
    column = x + lane % P.x.tile
    by_column = tl.where((column >= x_lo) & (column < x_hi), 0.0, MASKED)
    return dot(a, tl.trans(b), by_row + by_column)


@triton.jit
def gain_of(Gain):
    """What scales the incoming gradient, if anything: TEA's weight of the sliding branch."""
    return 1.0 if Gain is None else tl.load(Gain).to(tl.float32)
