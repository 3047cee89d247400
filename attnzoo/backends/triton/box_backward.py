"""The gradients of sliding and window attention. There are no atomics, so they are deterministic.

`Gain`, where given, scales the incoming gradient: it is TEA's weight of the sliding branch.
"""

import triton
import triton.language as tl

from .runtime import LOG2E, dot, load_rows
from .tiles import (
    load_statistic,
    load_tile,
    masked_products,
    next_partner,
    partners,
    place,
    spans,
    store_statistic,
    store_tile,
    sub_grid,
    tile_bias,
    tokens,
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


@triton.jit
def _gain(Gain):
    return 1.0 if Gain is None else tl.load(Gain).to(tl.float32)


@triton.jit(do_not_specialize=SIZES)
def query_gradient(
    Q, K, V, Bias, Out, Lse, DOut, DLse, Gain, DQKV, Softmax, H, W, rows, columns, scale,
    P: tl.constexpr,
):  # fmt: skip
    """Writes dq, and for the kernels that follow, `Softmax`: each lse in base 2, and its delta."""
    head, job = tl.program_id(0) % P.heads, tl.program_id(0) // P.heads
    ty, tx = job // columns % rows, job % columns
    origin, lse_origin, h, w = sub_grid(job // (rows * columns), head, H, W, P)
    y, y_end = place(ty, h, P)
    x, x_end = place(tx, w, P)
    own = tokens(y, x, y_end, x_end, W, P)
    q = load_tile(Q, origin, head, own, P.q_spacing, P)
    out = load_tile(Out, origin, head, own, P.heads * P.dim, P)
    dout = load_tile(DOut, origin, head, own, P.heads * P.dim, P)
    lse = load_statistic(Lse, lse_origin, own) * LOG2E
    delta = tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)
    if DLse is not None:
        delta -= load_statistic(DLse, lse_origin, own)
    store_statistic(Softmax, lse_origin, own, lse, 2)
    store_statistic(Softmax + 1, lse_origin, own, delta, 2)
    top, down = partners(ty, h, False, P)
    left, across = partners(tx, w, False, P)
    box = spans(y, x, h, w, False, P)

    dq = tl.zeros([64, P.block], tl.float32)
    ky, kx = top, left
    for _ in range(down * across):
        other = tokens(ky, kx, y_end, x_end, W, P)
        k = load_tile(K, origin, head, other, P.k_spacing, P)
        v = load_tile(V, origin, head, other, P.v_spacing, P)
        bias = None if Bias is None else tile_bias(Bias, head, y - ky, x - kx, False, P)
        p = _weights(masked_products(q, k, box, ky, kx), bias, lse[:, None], scale)
        ds = p * (dot(dout, tl.trans(v)) - delta[:, None])
        dq = dot(ds.to(k.dtype), k, dq)
        ky, kx = next_partner(ky, kx, left, across)
    store_tile(DQKV, origin, head, own, 3 * P.heads * P.dim, P, dq * (scale * _gain(Gain)))


@triton.jit(do_not_specialize=SIZES)
def key_gradient(
    Q, K, V, Bias, Softmax, DOut, Gain, DQKV, H, W, rows, columns, scale, P: tl.constexpr
):
    """Writes dk and dv. A key tile visits the query tiles that see it, so rows are keys here."""
    head, job = tl.program_id(0) % P.heads, tl.program_id(0) // P.heads
    ty, tx = job // columns % rows, job % columns
    origin, lse_origin, h, w = sub_grid(job // (rows * columns), head, H, W, P)
    y, y_end = place(ty, h, P)
    x, x_end = place(tx, w, P)
    own = tokens(y, x, y_end, x_end, W, P)
    k = load_tile(K, origin, head, own, P.k_spacing, P)
    v = load_tile(V, origin, head, own, P.v_spacing, P)
    top, down = partners(ty, h, True, P)
    left, across = partners(tx, w, True, P)
    box = spans(y, x, h, w, True, P)

    dk = tl.zeros([64, P.block], tl.float32)
    dv = tl.zeros([64, P.block], tl.float32)
    qy, qx = top, left
    for _ in range(down * across):
        other = tokens(qy, qx, y_end, x_end, W, P)
        q = load_tile(Q, origin, head, other, P.q_spacing, P)
        dout = load_tile(DOut, origin, head, other, P.heads * P.dim, P)
        lse, delta = _load_softmax(Softmax, lse_origin, other)
        bias = None if Bias is None else tile_bias(Bias, head, qy - y, qx - x, True, P)
        p = _weights(masked_products(k, q, box, qy, qx), bias, lse[None, :], scale)
        ds = p * (dot(v, tl.trans(dout)) - delta[None, :])
        dv = dot(p.to(dout.dtype), dout, dv)
        dk = dot(ds.to(q.dtype), q, dk)
        qy, qx = next_partner(qy, qx, left, across)
    WIDTH: tl.constexpr = P.heads * P.dim
    store_tile(DQKV + WIDTH, origin, head, own, 3 * WIDTH, P, dk * (scale * _gain(Gain)))
    store_tile(DQKV + 2 * WIDTH, origin, head, own, 3 * WIDTH, P, dv * _gain(Gain))


@triton.jit
def _tiles_with(slot, side, tiles, P: tl.constexpr):
    """Along one axis, the query tiles that have keys in `slot`: the first, and how many."""
    if P.sliding:
        # Only windows that a border has pushed aside reach beyond the usual span.
        pushed_back = tl.maximum(side // P.dilation - P.window // 2, 0) // 8
        first = tl.where(slot < P.spare_slots, pushed_back, 0)
        beyond = slot >= P.spare_slots + P.span
        count = tl.where(beyond, tl.minimum(P.spare_slots, tiles), tiles - first)
    else:
        first = tl.maximum(-slot + P.span - 1, 0)
        count = tiles // P.span * (P.span - tl.abs(-slot + P.span - 1))
    return first, count


@triton.jit
def _nth_tile(n, slot, first, P: tl.constexpr):
    if not P.sliding and P.span > 1:
        per_cell = P.span - tl.abs(-slot + P.span - 1)
        cell = n >> (per_cell - 1) if P.span == 2 else n // per_cell
        n += cell * (P.span - per_cell)
    return first + n


@triton.jit(do_not_specialize=[*SIZES, "grids", "splits"])
def pair_gradient(
    Q, K, V, Bias, Softmax, Lse, DLse, DOut, DQKV, Partial, H, W, rows, columns, scale,
    grids, splits, P: tl.constexpr,
):  # fmt: skip
    """Sums the logits' gradient, in registers, over tile pairs in one relative position, a *slot*.

    Where a window is a single tile there is no `Softmax`, and this also writes dq, dk and dv.
    """
    head, job = tl.program_id(0) % P.heads, tl.program_id(0) // P.heads
    slot_y, slot_x, split = job // P.slots % P.slots, job % P.slots, job // (P.slots * P.slots)
    dy, dx = slot_y * 8 + P.first_slot, slot_x * 8 + P.first_slot
    top, down = _tiles_with(slot_y, H, rows, P)
    left, across = _tiles_with(slot_x, W, columns, P)
    pairs = grids * down * across
    share = tl.cdiv(grids * rows * columns, splits)
    Partial += (((head * P.slots + slot_y) * P.slots + slot_x) * splits + split) * 256
    difference = tl.arange(0, 16)
    Patch = Partial + difference[None, :] * 16 + difference[:, None]
    if split * share >= pairs:
        tl.store(Patch, 0.0)
        return
    bias = None if Bias is None else tile_bias(Bias, head, -dy, -dx, False, P)

    WIDTH: tl.constexpr = P.heads * P.dim
    total = tl.zeros([64, 64], tl.float32)
    line, column = split * share // across, split * share % across
    grid, row = line // down, line % down
    for _ in range(split * share, tl.minimum(split * share + share, pairs)):
        origin, lse_origin, h, w = sub_grid(grid, head, H, W, P)
        y, y_end = place(_nth_tile(row, slot_y, top, P), h, P)
        x, x_end = place(_nth_tile(column, slot_x, left, P), w, P)
        # Counting on is much cheaper than dividing.
        column = tl.where(column + 1 == across, 0, column + 1)
        row += (column == 0).to(tl.int32)
        grid, row = grid + (row == down).to(tl.int32), tl.where(row == down, 0, row)
        own = tokens(y, x, y_end, x_end, W, P)
        other = tokens(y + dy, x + dx, y_end, x_end, W, P, True)
        q = load_tile(Q, origin, head, own, P.q_spacing, P)
        dout = load_tile(DOut, origin, head, own, WIDTH, P)
        k = load_tile(K, origin, head, other, P.k_spacing, P)
        v = load_tile(V, origin, head, other, P.v_spacing, P)
        if Softmax is None:
            lse = load_statistic(Lse, lse_origin, own) * LOG2E
        else:
            lse, delta = _load_softmax(Softmax, lse_origin, own)
        lse = tl.where(own[2], lse, 1e30)  # no weight for a query off the map
        products = masked_products(q, k, spans(y, x, h, w, False, P), y + dy, x + dx)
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
            store_tile(DQKV, origin, head, own, 3 * WIDTH, P, dot(ds, k) * scale)
            store_tile(DQKV + WIDTH, origin, head, own, 3 * WIDTH, P, dot(tl.trans(ds), q) * scale)
            store_tile(DQKV + 2 * WIDTH, origin, head, own, 3 * WIDTH, P, dot(tl.trans(p), dout))

    if Bias is not None:
        # Sum the diagonals: (query y, key y) to their 15 differences, and x likewise.
        by_axis = total.reshape(8, 8, 8, 8).permute(0, 2, 1, 3).reshape(64, 64)
        lane = tl.arange(0, 64)[:, None]
        fold = (lane // 8 - lane % 8 + 7 == difference[None, :]).to(tl.float32)
        PRECISION: tl.constexpr = "tf32x3" if Q.dtype.element_ty == tl.float32 else "tf32"
        by_x = tl.trans(tl.dot(by_axis, fold, input_precision=PRECISION))
        tl.store(Patch, tl.dot(by_x, fold, input_precision=PRECISION))


@triton.jit(do_not_specialize=["splits"])
def bias_gradient(Partial, Gain, DBias, splits, P: tl.constexpr, BLOCK: tl.constexpr):
    """Gathers one row of the table's gradient from `pair_gradient`'s 15×15 patches."""
    SIDE: tl.constexpr = 2 * P.window - 1
    head, row = tl.program_id(0) // SIDE, tl.program_id(0) % SIDE
    column, split = tl.arange(0, BLOCK), tl.arange(0, 32)[:, None]
    y = row - (P.window - 1) + P.first_slot + 7
    x = (column - (P.window - 1) + P.first_slot + 7)[None, :]
    total = tl.zeros([32, BLOCK], tl.float32)
    for first in range(0, splits, 32):
        # Patches are 8 apart, so each entry lies in two of them along each axis.
        for corner in tl.static_range(4):
            patch_y, patch_x = (y & 7) + corner // 2 * 8, (x & 7) + corner % 2 * 8
            slot_y, slot_x = (patch_y - y) >> 3, (patch_x - x) >> 3
            exists = (slot_y >= 0) & (slot_y < P.slots) & (slot_x >= 0) & (slot_x < P.slots)
            patch = ((head * P.slots + slot_y) * P.slots + slot_x) * splits + first + split
            entry = Partial + patch * 256 + patch_y * 16 + patch_x
            total += tl.load(entry, exists & (first + split < splits), other=0.0)
    DBias += tl.program_id(0) * SIDE + column
    tl.store(DBias, tl.sum(total, 0) * _gain(Gain), column < SIDE)
