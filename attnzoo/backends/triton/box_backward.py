"""The gradients of sliding and window attention. With no atomics, they are deterministic.

Without `DK` and `DV`, all three gradients are packed in `DQ`.
"""

import triton
import triton.language as tl

from .box_bias import store_patch, tile_bias
from .runtime import LOG2E, dot, load_rows
from .tiles import (
    gain_of,
    group_partners,
    load_statistic,
    load_tile,
    masked_products,
    next_partner,
    other_side,
    other_tokens,
    own_tokens,
    partners,
    place,
    spans,
    store_statistic,
    store_tile,
    sub_grid,
)

SIZES = ["H", "W", "rows", "columns"]


@triton.jit
def _weights(products, bias, lse, scale):
    """The softmax again, from its log-sum-exp in base 2."""
    if bias is None:
        weights = tl.exp2(products * (scale * LOG2E) - lse)
    else:
        weights = tl.exp2((products * scale + bias) * LOG2E - lse)
    return weights


@triton.jit
def _load_softmax(Softmax, origin, tile):
    first, pixels, valid = tile
    return tl.split(load_rows(Softmax + (origin + first) * 2, pixels * 2, valid, 0, 2, 2))


@triton.jit(do_not_specialize=SIZES)
def query_gradient(
    Q, K, V, Bias, Out, Lse, DOut, DLse, Gain, DQ, Softmax, H, W, rows, columns, scale,
    P: tl.constexpr,
):  # fmt: skip
    """Writes dq, and for the kernels that follow, `Softmax`: each lse in base 2, and its delta."""
    head, job = tl.program_id(0) % P.heads, tl.program_id(0) // P.heads
    grid, ty, tx = job // (rows * columns), job // columns % rows, job % columns
    origin, lse_origin, h, w = sub_grid(grid, head, H, W, P)
    KH, KW = other_side(H, P.y), other_side(W, P.x)
    k_origin, _lse, kh, kw = sub_grid(grid, head, KH, KW, P)
    y, y_end = place(ty, h, P.y)
    x, x_end = place(tx, w, P.x)
    own = own_tokens(y, x, y_end, x_end, W, P)
    q = load_tile(Q, origin, head, own, P.q)
    out = load_tile(Out, origin, head, own, P.out)
    dout = load_tile(DOut, origin, head, own, P.out)
    lse = load_statistic(Lse, lse_origin, own) * LOG2E
    delta = tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)
    if DLse is not None:
        delta -= load_statistic(DLse, lse_origin, own)
    store_statistic(Softmax, lse_origin, own, lse, 2)
    store_statistic(Softmax + 1, lse_origin, own, delta, 2)
    top, down, bottom = partners(ty, h, kh, P.y)
    left, across, right = partners(tx, w, kw, P.x)
    box = spans(y, x, h, w, kh, kw, P)

    dq = tl.zeros([64, P.q.block], tl.float32)
    ky, kx = top, left
    for _ in range(down * across):
        other = other_tokens(ky, kx, bottom, right, KW, P)
        k = load_tile(K, k_origin, head, other, P.k)
        v = load_tile(V, k_origin, head, other, P.v)
        bias = None if Bias is None else tile_bias(Bias, head, y, x, ky, kx, False, P)
        p = _weights(masked_products(q, k, box, ky, kx, P), bias, lse[:, None], scale)
        ds = p * (dot(dout, tl.trans(v)) - delta[:, None])
        dq = dot(ds.to(k.dtype), k, dq)
        ky, kx = next_partner(ky, kx, left, across, P)
    store_tile(DQ, origin, head, own, P.dq, dq * (scale * gain_of(Gain)))


@triton.jit(do_not_specialize=SIZES)
def key_gradient(
    Q, K, V, Bias, Softmax, DOut, Gain, DQ, DK, DV, H, W, rows, columns, scale,
    P: tl.constexpr, FORWARD: tl.constexpr,
):  # fmt: skip
    """Writes dk and dv. A key tile visits the query tiles that see it, so rows are keys here.

    The sizes are those of the keys' map, and `P` is the `FORWARD` plan inverted.
    """
    head, job = tl.program_id(0) % P.heads, tl.program_id(0) // P.heads
    grid, ty, tx = job // (rows * columns), job // columns % rows, job % columns
    origin, _lse, h, w = sub_grid(grid, head, H, W, P)
    QH, QW = other_side(H, P.y), other_side(W, P.x)
    q_origin, lse_origin, qh, qw = sub_grid(grid, head, QH, QW, P)
    y, y_end = place(ty, h, P.y)
    x, x_end = place(tx, w, P.x)
    own = own_tokens(y, x, y_end, x_end, W, P)
    k = load_tile(K, origin, head, own, P.k)
    v = load_tile(V, origin, head, own, P.v)
    top, down, bottom = partners(ty, h, qh, P.y)
    left, across, right = partners(tx, w, qw, P.x)
    box = spans(y, x, h, w, qh, qw, P)

    dk = tl.zeros([64, P.k.block], tl.float32)
    dv = tl.zeros([64, P.v.block], tl.float32)
    qy, qx = top, left
    for _ in range(down * across):
        other = other_tokens(qy, qx, bottom, right, QW, P)
        q = load_tile(Q, q_origin, head, other, P.q)
        dout = load_tile(DOut, q_origin, head, other, P.out)
        lse, delta = _load_softmax(Softmax, lse_origin, other)
        bias = None if Bias is None else tile_bias(Bias, head, qy, qx, y, x, True, FORWARD)
        p = _weights(masked_products(k, q, box, qy, qx, P), bias, lse[None, :], scale)
        ds = p * (dot(v, tl.trans(dout)) - delta[None, :])
        dv = dot(p.to(dout.dtype), dout, dv)
        dk = dot(ds.to(q.dtype), q, dk)
        qy, qx = next_partner(qy, qx, left, across, P)
    store_tile(DQ if DK is None else DK, origin, head, own, P.dk, dk * (scale * gain_of(Gain)))
    store_tile(DQ if DV is None else DV, origin, head, own, P.dv, dv * gain_of(Gain))


@triton.jit
def _groups_on_map(start, steps, GROUP: tl.constexpr, TILE: tl.constexpr):
    """The groups [lo, hi) in which a tile touches the map, from its `start` in the first group."""
    lo = tl.cdiv(tl.maximum(-start - (TILE - 1), 0), GROUP)
    return lo, tl.cdiv(tl.maximum(steps - start, 0), GROUP)


@triton.jit
def _tiles_with(slot, side, tiles, A: tl.constexpr):
    """Along one axis, the query tiles that have keys in `slot`.

    Returns how many of the finer map's pixels later those keys start, the first such tile, how
    many a group has, and how many there are in all.
    """
    if A.paired:
        query, key, steps = slot // A.visits, slot % A.visits, tl.cdiv(side, A.dilation)
        lo, hi = _groups_on_map(query * A.tile - A.offset, steps, A.group, A.tile)
        if not A.zero_pad:
            start = key * A.tile - (A.other_offset + A.halo)
            key_lo, key_hi = _groups_on_map(start, other_side(steps, A), A.other_group, A.tile)
            lo, hi = tl.maximum(lo, key_lo), tl.minimum(hi, key_hi)
        apart = key * A.other_stride - query * A.stride
        first, per_group, count = lo * A.group_tiles + query, 1, tl.maximum(hi - lo, 0)
    else:
        apart, last = slot + A.least_apart, tiles - 1
        if A.sliding:
            # Only windows that a border has pushed aside reach beyond the usual slots.
            HALF: tl.constexpr = A.halo * A.other_stride // A.stride
            pushed_back = tl.maximum(side // A.dilation - HALF, 0) // A.tile
            first = tl.where(slot < A.spare_slots, pushed_back, 0)
            pushed_on = tl.minimum((HALF + A.tile - 1) // A.tile - 1, last)
            last = tl.where(slot >= A.slots - A.spare_slots, pushed_on, last)
        else:
            first = tl.cdiv(tl.maximum(-apart, 0), A.stride)
            last = ((A.visits - 1) * A.other_stride - apart) // A.stride
            last = tl.minimum(last, A.group_tiles - 1)
        if A.other_stride > 1:  # coarse tiles are at this distance from only some fine ones
            first += (A.other_stride - (first + apart) % A.other_stride) % A.other_stride
        per_group = (last - first + A.other_stride) // A.other_stride
        count = per_group if A.sliding else tiles // A.group_tiles * per_group
    return apart * A.tile - A.halo * A.other_stride, first, per_group, count


@triton.jit
def _nth_pair(n, tiles, steps, key_steps, A: tl.constexpr):
    """Of `_tiles_with`: the first step of the queries and their end, and likewise the keys'."""
    later, first, per_group, _ = tiles
    if A.sliding:
        tile = first + n * A.other_stride
    elif A.fullest_slot == 1:
        tile = first + n * A.group_tiles
    else:
        group = n >> (per_group - 1) if A.fullest_slot == 2 else n // per_group
        tile = first + n * A.other_stride + group * (A.group_tiles - per_group * A.other_stride)
    query, end = place(tile, steps, A)
    _lo, _hi, key_end = group_partners(tile, key_steps, A)
    return query, end, (query * A.stride + later) // A.other_stride, key_end


@triton.jit(do_not_specialize=[*SIZES, "grids", "splits", "share"])
def pair_gradient(
    Q, K, V, Bias, Softmax, Lse, DLse, DOut, DQ, DK, DV, Partial, H, W, rows, columns, scale,
    grids, splits, share, P: tl.constexpr,
):  # fmt: skip
    """Sums the logits' gradient, in registers, over a `share` of the tile pairs in one slot.

    Where a window is a single tile there is no `Softmax`, and this also writes dq, dk and dv.
    """
    head, job = tl.program_id(0) % P.heads, tl.program_id(0) // P.heads
    slot_y, slot_x = job // P.x.slots % P.y.slots, job % P.x.slots
    split = job // (P.y.slots * P.x.slots)
    by_y, by_x = _tiles_with(slot_y, H, rows, P.y), _tiles_with(slot_x, W, columns, P.x)
    down, across = by_y[3], by_x[3]
    pairs = grids * down * across
    patch = ((head * P.y.slots + slot_y) * P.x.slots + slot_x) * splits + split
    Partial += patch.to(tl.int64) * P.patch
    if split * share >= pairs:
        tl.store(Partial + tl.arange(0, P.patch), 0.0)
        return
    bias = None
    if Bias is not None:
        some_y, some_x = _nth_pair(0, by_y, H, H, P.y), _nth_pair(0, by_x, W, W, P.x)
        bias = tile_bias(Bias, head, some_y[0], some_x[0], some_y[2], some_x[2], False, P)

    KH, KW = other_side(H, P.y), other_side(W, P.x)
    total = tl.zeros([64, 64], tl.float32)
    line, column = split * share // across, split * share % across
    grid, row = line // down, line % down
    for _ in range(split * share, tl.minimum(split * share + share, pairs)):
        origin, lse_origin, h, w = sub_grid(grid, head, H, W, P)
        k_origin, _lse, kh, kw = sub_grid(grid, head, KH, KW, P)
        y, y_end, ky, bottom = _nth_pair(row, by_y, h, kh, P.y)
        x, x_end, kx, right = _nth_pair(column, by_x, w, kw, P.x)
        # Counting on is much cheaper than dividing.
        column = tl.where(column + 1 == across, 0, column + 1)
        row += (column == 0).to(tl.int32)
        grid, row = grid + (row == down).to(tl.int32), tl.where(row == down, 0, row)
        own = own_tokens(y, x, y_end, x_end, W, P)
        other = other_tokens(ky, kx, bottom, right, KW, P, True)
        q = load_tile(Q, origin, head, own, P.q)
        dout = load_tile(DOut, origin, head, own, P.out)
        k = load_tile(K, k_origin, head, other, P.k)
        v = load_tile(V, k_origin, head, other, P.v)
        if Softmax is None:
            lse = load_statistic(Lse, lse_origin, own) * LOG2E
        else:
            lse, delta = _load_softmax(Softmax, lse_origin, own)
        lse = tl.where(own[2], lse, 1e30)  # no weight for a query off the map
        products = masked_products(q, k, spans(y, x, h, w, kh, kw, P), ky, kx, P)
        p = _weights(products, bias, lse[:, None], scale)
        dp = dot(dout, tl.trans(v))
        if Softmax is None:
            delta = tl.sum(p * dp, 1)
        if DLse is not None:
            delta -= load_statistic(DLse, lse_origin, own)
        ds = p * (dp - delta[:, None])
        total += ds
        if Softmax is None:
            ds, p = ds.to(q.dtype), p.to(q.dtype)
            store_tile(DQ, origin, head, own, P.dq, dot(ds, k) * scale)
            store_tile(
                DQ if DK is None else DK, k_origin, head, other, P.dk, dot(tl.trans(ds), q) * scale
            )
            store_tile(
                DQ if DV is None else DV, k_origin, head, other, P.dv, dot(tl.trans(p), dout)
            )

    if Bias is not None:
        store_patch(Partial, total, slot_y, slot_x, Q.dtype.element_ty, P)
