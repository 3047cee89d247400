"""`topk_attention`: a tile of 4×4 queries holds the logits of all the keys in reach, its *halo*.

The backward pass chooses its keys again, so no rounding can set it against a stored choice. Halos
overlap, so it sums with atomics. Every product has 16 rows, too few for Hopper's asynchronous
products, whose hazards `dot` describes.
"""

# mypy: disable-error-code="assignment"

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...ops.box import Box
from ..sparse_op import Call, topk_operator
from .backend import TRITON, why_not_dtype
from .indexed import empty_gradients, why_not_atomics
from .runtime import Constants, cdiv, dot, launch, pixel_rows

PART = tl.constexpr(128)  # keys in one product; a halo is a tuple of such parts
TABLES = tl.constexpr(64)  # copies of the bias's gradient, so that few atomics meet in one entry


def _parts(window_rows: int, window_columns: int) -> int:
    return cdiv((window_rows + 3) * (window_columns + 3), PART.value)


@dataclass(frozen=True)
class TopkPlan(Constants):
    window_rows: int
    window_columns: int
    keys: int
    heads: int
    dim: int
    value_dim: int
    q_spacing: int
    k_spacing: int
    v_spacing: int

    @property
    def parts(self) -> int:
        return _parts(self.window_rows, self.window_columns)

    @property
    def entries(self) -> int:
        return (2 * self.window_rows - 1) * (2 * self.window_columns - 1)


@triton.jit
def _first_key(query, length, WINDOW: tl.constexpr, COUNT: tl.constexpr):
    """Where COUNT keys start, if they are the window of `query` and those after it."""
    return tl.maximum(tl.minimum(query - WINDOW // 2, length - COUNT), 0)


@triton.jit
def _tile(H, W, P: tl.constexpr):
    """This program's head and halo, and its queries. Places count from the halo's first pixel."""
    head, job = tl.program_id(0) % P.heads, tl.program_id(0) // P.heads
    rows, columns = tl.cdiv(H, 4), tl.cdiv(W, 4)
    image, y, x = job // (rows * columns), job // columns % rows * 4, job % columns * 4
    top = _first_key(y, H, P.window_rows, P.window_rows + 3)
    left = _first_key(x, W, P.window_columns, P.window_columns + 3)
    origin = (image.to(tl.int64) * H + top) * W + left
    lane = tl.arange(0, 16)
    return (head, origin, W, H - top, W - left), (y - top + lane // 4, x - left + lane % 4)


@triton.jit
def _keys(PART_NUMBER: tl.constexpr, P: tl.constexpr):
    """The last part may reach beyond the halo, to keys that no query sees."""
    slot = PART_NUMBER * PART + tl.arange(0, PART)
    return slot // (P.window_columns + 3), slot % (P.window_columns + 3)


@triton.jit
def _on_map(halo, tokens):
    return (tokens[0] < halo[3]) & (tokens[1] < halo[4])


@triton.jit
def _channels(X, halo, tokens, first, SPACING: tl.constexpr, DIM: tl.constexpr):
    """The addresses of 16 channels of each token, and which of them exist."""
    head, origin, W, _rows, _columns = halo
    valid, channel = _on_map(halo, tokens), (first + tl.arange(0, 16))[None, :]
    pixels = tl.where(valid, tokens[0] * W + tokens[1], 0).to(tl.int64)[:, None]
    X += origin * SPACING + head * DIM
    return X + (pixels * SPACING + channel), valid[:, None] & (channel < DIM)


@triton.jit
def _load(X, halo, tokens, first, SPACING: tl.constexpr, DIM: tl.constexpr):
    address, mask = _channels(X, halo, tokens, first, SPACING, DIM)
    return tl.load(address, mask, other=0.0)


@triton.jit
def _pairs(halo, own, keys, P: tl.constexpr):
    """Whether each query sees each key, and their entry in the bias."""
    top = _first_key(own[0], halo[3], P.window_rows, P.window_rows)[:, None]
    left = _first_key(own[1], halo[4], P.window_columns, P.window_columns)[:, None]
    y, x = keys[0][None, :], keys[1][None, :]
    seen = (y >= top) & (y < top + P.window_rows) & (x >= left) & (x < left + P.window_columns)
    seen &= _on_map(halo, own)[:, None] & _on_map(halo, keys)[None, :]
    SIDE: tl.constexpr = 2 * P.window_columns - 1
    centre = halo[0] * P.entries + P.entries // 2
    return seen, (centre + own[0] * SIDE + own[1])[:, None] - (y * SIDE + x)


@triton.jit
def _products(
    A, B, halo, own, keys, A_SPACING: tl.constexpr, B_SPACING: tl.constexpr, DIM: tl.constexpr
):
    total = tl.zeros([16, PART], tl.float32)
    for first in range(0, DIM, 16):
        b = _load(B, halo, keys, first, B_SPACING, DIM)
        total = dot(_load(A, halo, own, first, A_SPACING, DIM), tl.trans(b), total)
    return total


@triton.jit
def _mix(
    Out, weights, X, halo, own, factor, SPACING: tl.constexpr, DIM: tl.constexpr, P: tl.constexpr
):
    for first in range(0, DIM, 16):
        total = tl.zeros([16, 16], tl.float32)
        for part in tl.static_range(P.parts):
            total = dot(weights[part], _load(X, halo, _keys(part, P), first, SPACING, DIM), total)
        address, mask = _channels(Out, halo, own, first, P.heads * DIM, DIM)
        tl.store(address, total * factor, mask)


@triton.jit
def _spread(
    Sums, weights, X, halo, own, keys, factor, SPACING: tl.constexpr, DIM: tl.constexpr,
    P: tl.constexpr,
):  # fmt: skip
    """Adds the queries' rows of `X`, times one part of the weights, to those keys' `Sums`."""
    for first in range(0, DIM, 16):
        rows = _load(X, halo, own, first, SPACING, DIM)
        terms = tl.trans(dot(tl.trans(rows), weights)) * factor
        address, mask = _channels(Sums, halo, keys, first, P.heads * DIM, DIM)
        tl.atomic_add(address, terms, mask & (terms != 0), sem="relaxed")


@triton.jit
def _as_float(rank):
    """Ranks are integers in the order of the floats that they stand for."""
    return tl.where(rank < 0, rank ^ 0x7FFFFFFF, rank).to(tl.float32, bitcast=True)[:, None]


@triton.jit
def _enough_from(logits, bound, P: tl.constexpr):
    found = tl.zeros([16, PART], tl.int32)
    for part in tl.static_range(P.parts):
        found += (logits[part] >= bound).to(tl.int32)
    return tl.sum(found, 1) >= P.keys


@triton.jit
def _cutoff(logits, P: tl.constexpr):
    """Each query's last logit to keep, a bit at a time. With too few above -inf it is NaN."""
    rank = tl.where(_enough_from(logits, 0.0, P), 0, -0x7FFFFFFF - 1).to(tl.int32)
    for step in range(31):
        higher = rank | (0x40000000 >> step)
        rank = tl.where(_enough_from(logits, _as_float(higher), P), higher, rank)
    return _as_float(rank)


@triton.jit
def _weights(Q, K, Bias, halo, own, scale, P: tl.constexpr):
    """The softmax's parts, not yet divided by their total, and 1 over that."""
    logits = ()
    peak = tl.full([16], -3.4028234e38, tl.float32)  # finite, for a query off the map
    for part in tl.static_range(P.parts):
        keys = _keys(part, P)
        seen, entry = _pairs(halo, own, keys, P)
        block = _products(Q, K, halo, own, keys, P.q_spacing, P.k_spacing, P.dim) * scale
        if Bias is not None:
            block += tl.load(Bias + entry, seen, other=0.0).to(tl.float32)
        block = tl.where(seen, block, -float("inf"))
        peak = tl.maximum(peak, tl.max(block, 1))
        logits += (block,)
    cutoff = _cutoff(logits, P)
    weights = ()
    total = tl.zeros([16], tl.float32)
    for part in tl.static_range(P.parts):
        block = tl.where(logits[part] < cutoff, 0.0, tl.exp(logits[part] - peak[:, None]))
        total += tl.sum(block, 1)
        weights += (block,)
    return weights, 1 / tl.where(total == 0, 1.0, total)[:, None]


@triton.jit(do_not_specialize=["H", "W"])
def topk_forward(Q, K, V, Bias, Out, H, W, scale, P: tl.constexpr):
    halo, own = _tile(H, W, P)
    weights, share = _weights(Q, K, Bias, halo, own, scale, P)
    narrow = ()
    for part in tl.static_range(P.parts):
        narrow += (weights[part].to(V.dtype.element_ty),)
    _mix(Out, narrow, V, halo, own, share, P.v_spacing, P.value_dim, P)


@triton.jit(do_not_specialize=["H", "W"])
def topk_backward(Q, K, V, Bias, DOut, DQ, DK, DV, DBias, H, W, scale, P: tl.constexpr):
    halo, own = _tile(H, W, P)
    weights, share = _weights(Q, K, Bias, halo, own, scale, P)
    WIDTH: tl.constexpr = P.heads * P.value_dim
    dweights = ()
    mean = tl.zeros([16], tl.float32)
    for part in tl.static_range(P.parts):
        block = _products(DOut, V, halo, own, _keys(part, P), WIDTH, P.v_spacing, P.value_dim)
        mean += tl.sum(weights[part] * share * block, 1)
        dweights += (block,)
    dlogits = ()
    for part in tl.static_range(P.parts):
        keys, weight = _keys(part, P), weights[part] * share
        dlogit = weight * (dweights[part] - mean[:, None])
        if DBias is not None:
            seen, entry = _pairs(halo, own, keys, P)
            table = DBias + tl.program_id(0) // P.heads % TABLES * (P.heads * P.entries)
            tl.atomic_add(table + entry, dlogit, seen & (weight != 0), sem="relaxed")
        weight, dlogit = weight.to(Q.dtype.element_ty), dlogit.to(Q.dtype.element_ty)
        _spread(DV, weight, DOut, halo, own, keys, 1.0, WIDTH, P.value_dim, P)
        _spread(DK, dlogit, Q, halo, own, keys, scale, P.q_spacing, P.dim, P)
        dlogits += (dlogit,)
    _mix(DQ, dlogits, K, halo, own, scale, P.k_spacing, P.dim, P)


def _launch(kernel: Any, call: Call, *tensors: Tensor | None) -> None:
    batch, height, width, heads, dim = call.q.shape
    inputs, spacings = zip(*map(pixel_rows, call[:3]), strict=True)
    rows, columns, keys = call.choice
    plan = TopkPlan(
        rows, columns, min(keys, rows * columns), heads, dim, call.v.shape[4], *spacings
    )
    bias = None if call.bias is None else call.bias.contiguous()
    grid = (batch * cdiv(height, 4) * cdiv(width, 4) * heads,)
    arguments = *inputs, bias, *tensors, height, width, call.scale, plan
    launch(kernel, grid, *arguments, num_warps=4 if plan.parts <= 3 else 8)


def _forward(call: Call, _: Tensor) -> Tensor:
    out = call.q.new_empty(call.out_shape)
    _launch(topk_forward, call, out)
    return out


def _backward(call: Call, _: Tensor, dout: Tensor) -> tuple[Tensor | None, ...]:
    grads, tables = empty_gradients(call), None
    if call.bias is not None:
        tables = call.bias.new_zeros(TABLES.value, *call.bias.shape, dtype=torch.float32)
    _launch(topk_backward, call, dout.contiguous(), *grads, tables)
    return *grads, None if tables is None else tables.sum(0)


def _why_not(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, *_: Any) -> str | None:
    rows, columns = box.rows.window, box.columns.window
    side = 21 if q.dtype == torch.float32 else 31  # a halo's weights must fit in 99 KB
    if _parts(rows, columns) > _parts(side, side):
        return f"its windows in {q.dtype} are at most about {side}×{side}, not {rows}×{columns}"
    return why_not_dtype(q.dtype) or why_not_atomics(q, k, v, bias)


TRITON.kernel("pruned_attention", _why_not, repeatable_gradients=False)(
    topk_operator("triton", _forward, _backward)
)
