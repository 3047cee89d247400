"""Sliding and window attention: a query tile visits its key tiles with an online softmax."""

import triton
import triton.language as tl

from .box_bias import tile_bias
from .pooled_kernels import load_pooled, pooled_weights
from .runtime import LOG2E, dot
from .tiles import (
    NO_PEAK,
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


@triton.jit(do_not_specialize=["H", "W", "rows", "columns"])
def box_forward(
    Q, K, V, Bias, Out, Lse, Pooled, Alpha, Mixed, H, W, rows, columns, scale,
    P: tl.constexpr, CELLS: tl.constexpr,
):  # fmt: skip
    """With `Pooled` keys and values, TEA's sum of both branches goes to `Mixed`."""
    head, job = tl.program_id(0) % P.heads, tl.program_id(0) // P.heads
    grid, ty, tx = job // (rows * columns), job // columns % rows, job % columns
    origin, lse_origin, h, w = sub_grid(grid, head, H, W, P)
    KH, KW = other_side(H, P.y), other_side(W, P.x)
    k_origin, _lse, kh, kw = sub_grid(grid, head, KH, KW, P)
    y, y_end = place(ty, h, P.y)
    x, x_end = place(tx, w, P.x)
    own = own_tokens(y, x, y_end, x_end, W, P)
    q = load_tile(Q, origin, head, own, P.q)
    top, down, bottom = partners(ty, h, kh, P.y)
    left, across, right = partners(tx, w, kw, P.x)
    box = spans(y, x, h, w, kh, kw, P)

    unit = scale * LOG2E if Bias is None else LOG2E
    peak = tl.full([64], NO_PEAK, tl.float32)
    total = tl.zeros([64], tl.float32)
    out = tl.zeros([64, P.v.block], tl.float32)
    ky, kx = top, left
    for _ in range(down * across):
        other = other_tokens(ky, kx, bottom, right, KW, P)
        k = load_tile(K, k_origin, head, other, P.k)
        v = load_tile(V, k_origin, head, other, P.v)
        s = masked_products(q, k, box, ky, kx, P)
        if Bias is not None:
            s = s * scale + tile_bias(Bias, head, y, x, ky, kx, False, P)
        new_peak = tl.maximum(peak, tl.max(s, 1) * unit)
        p = tl.exp2(s * unit - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(p, 1)
        out = dot(p.to(v.dtype), v, out * decay[:, None])
        peak = new_peak
        ky, kx = next_partner(ky, kx, left, across, P)

    total = tl.maximum(total, 1e-30)  # only tokens off the map have no key
    out *= (1 / total)[:, None]
    if Out is not None:
        store_tile(Out, origin, head, own, P.out, out)
        store_statistic(Lse, lse_origin, own, (peak + tl.log2(total)) / LOG2E)
    if Pooled is not None:
        image = grid // (P.y.dilation * P.x.dilation)
        keys, values = load_pooled(Pooled, image, head, CELLS, P.heads, P.q.dim, P.q.block)
        weights = pooled_weights(q, keys, scale, CELLS) * tl.load(Alpha + 1)
        out = dot(weights.to(q.dtype), values.to(q.dtype), out * tl.load(Alpha))
        store_tile(Mixed, origin, head, own, P.out, out)
