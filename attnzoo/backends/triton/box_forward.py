"""Sliding and window attention: a query tile visits its key tiles with an online softmax."""

import triton
import triton.language as tl

from .pooled_kernels import load_pooled, pooled_weights
from .runtime import LOG2E, dot
from .tiles import (
    NO_PEAK,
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


@triton.jit(do_not_specialize=["H", "W", "rows", "columns"])
def box_forward(
    Q, K, V, Bias, Out, Lse, Pooled, Alpha, Mixed, H, W, rows, columns, scale,
    P: tl.constexpr, CELLS: tl.constexpr,
):  # fmt: skip
    """With `Pooled` keys and values, TEA's sum of both branches goes to `Mixed`."""
    head, job = tl.program_id(0) % P.heads, tl.program_id(0) // P.heads
    grid, ty, tx = job // (rows * columns), job // columns % rows, job % columns
    origin, lse_origin, h, w = sub_grid(grid, head, H, W, P)
    y, y_end = place(ty, h, P)
    x, x_end = place(tx, w, P)
    own = tokens(y, x, y_end, x_end, W, P)
    q = load_tile(Q, origin, head, own, P.q_spacing, P)
    top, down = partners(ty, h, False, P)
    left, across = partners(tx, w, False, P)
    box = spans(y, x, h, w, False, P)

    unit = scale * LOG2E if Bias is None else LOG2E
    peak = tl.full([64], NO_PEAK, tl.float32)
    total = tl.zeros([64], tl.float32)
    out = tl.zeros([64, P.block], tl.float32)
    ky, kx = top, left
    for _ in range(down * across):
        other = tokens(ky, kx, y_end, x_end, W, P)
        k = load_tile(K, origin, head, other, P.k_spacing, P)
        v = load_tile(V, origin, head, other, P.v_spacing, P)
        s = masked_products(q, k, box, ky, kx)
        if Bias is not None:
            s = s * scale + tile_bias(Bias, head, y - ky, x - kx, False, P)
        new_peak = tl.maximum(peak, tl.max(s, 1) * unit)
        p = tl.exp2(s * unit - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(p, 1)
        out = dot(p.to(v.dtype), v, out * decay[:, None])
        peak = new_peak
        ky, kx = next_partner(ky, kx, left, across)

    total = tl.maximum(total, 1e-30)  # only tokens off the map have no key
    out *= (1 / total)[:, None]
    if Out is not None:
        store_tile(Out, origin, head, own, P.heads * P.dim, P, out)
        store_statistic(Lse, lse_origin, own, (peak + tl.log2(total)) / LOG2E)
    if Pooled is not None:
        image = grid // (P.dilation * P.dilation)
        keys, values = load_pooled(Pooled, image, head, CELLS, P.heads, P.dim, P.block)
        weights = pooled_weights(q, keys, scale, CELLS) * tl.load(Alpha + 1)
        out = dot(weights.to(q.dtype), values.to(q.dtype), out * tl.load(Alpha))
        store_tile(Mixed, origin, head, own, P.heads * P.dim, P, out)
