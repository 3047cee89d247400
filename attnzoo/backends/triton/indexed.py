"""`indexed_attention`: a few queries read their keys where they lie, with an online softmax.

Any query may list any key, so the gradients of keys and values are summed with atomics.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..eager import needs_gradient
from ..sparse_op import Call, indexed_operator
from .backend import TRITON, why_not_dtype, why_not_head
from .runtime import Constants, block_size, cdiv, launch, load_rows, pixel_rows, store_rows

SIZES = ["queries", "map_size", "pixels"]
STEPS = [f"{name}_{axis}" for name in ("index", "bias") for axis in ("pixel", "head", "slot")]


@dataclass(frozen=True)
class IndexedPlan(Constants):
    heads: int
    dim: int
    value_dim: int
    count: int
    q_spacing: int
    k_spacing: int
    v_spacing: int

    @property
    def block(self) -> int:
        return block_size(self.dim)

    @property
    def value_block(self) -> int:
        return block_size(self.value_dim)

    @property
    def slots(self) -> int:
        """How many of a query's keys are read at a time."""
        return min(triton.next_power_of_2(self.count), 8)

    @property
    def rows(self) -> int:
        """A program's queries: so many that a thread holds 32 channels of their keys."""
        return 4096 // (self.slots * max(self.block, self.value_block))


@triton.jit
def _queries(Q, queries, map_size, pixels, scale, P: tl.constexpr):
    """This program's queries times the scale, and where they and their images' keys are."""
    head = tl.program_id(0) % P.heads
    query = (tl.program_id(0) // P.heads).to(tl.int64) * P.rows + tl.arange(0, P.rows)
    valid = query < queries
    q = load_rows(Q + head * P.dim, query * P.q_spacing, valid, 0, P.dim, P.block)
    return q.to(tl.float32) * scale, (query, head, valid, query // map_size * pixels)


@triton.jit
def _channels(X, key, filled, head, SPACING: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """(queries, slots, channels): the addresses of one head of each key, and which to touch."""
    channel = tl.arange(0, BLOCK)[None, None, :]
    return X + (key * SPACING + head * DIM)[:, :, None] + channel, filled[:, :, None] & (
        channel < DIM
    )


@triton.jit
def _read_slots(q, at, K, V, Index, Bias, steps, pixels, first, P: tl.constexpr):
    """The slots from `first` on: their logits, keys and values, pixels, and which are filled."""
    query, head, valid, origin = at
    query, slot = query[:, None], (first + tl.arange(0, P.slots).to(tl.int64))[None, :]
    filled, wide_head = valid[:, None] & (slot < P.count), head.to(tl.int64)
    key = tl.load(
        Index + query * steps[0] + wide_head * steps[1] + slot * steps[2], filled, other=-1
    )
    filled &= (key >= 0) & (key < pixels)
    key = origin[:, None] + key
    address, mask = _channels(K, key, filled, head, P.k_spacing, P.dim, P.block)
    k = tl.load(address, mask, other=0.0).to(tl.float32)
    address, mask = _channels(V, key, filled, head, P.v_spacing, P.value_dim, P.value_block)
    v = tl.load(address, mask, other=0.0).to(tl.float32)
    logits = tl.sum(q[:, None, :] * k, 2)
    if Bias is not None:
        entry = Bias + query * steps[3] + wide_head * steps[4] + slot * steps[5]
        logits += tl.load(entry, filled, other=0.0).to(tl.float32)
    return tl.where(filled, logits, -float("inf")), k, v, key, filled


@triton.jit
def _attend(q, at, K, V, Index, Bias, steps, pixels, P: tl.constexpr):
    """The output, and what turns a logit into its weight: the peak, and 1 over the total."""
    peak = tl.full([P.rows], -3.4028234e38, tl.float32)  # finite, for a query with no key
    total = tl.zeros([P.rows], tl.float32)
    out = tl.zeros([P.rows, P.value_block], tl.float32)
    for first in range(0, P.count, P.slots):
        logits, _k, v, _key, _filled = _read_slots(
            q, at, K, V, Index, Bias, steps, pixels, first, P
        )
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights, decay = tl.exp(logits - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        out = out * decay[:, None] + tl.sum(weights[:, :, None] * v, 1)
        peak = new_peak
    share = 1 / tl.where(total == 0, 1.0, total)
    return out * share[:, None], peak, share


@triton.jit(do_not_specialize=SIZES + STEPS)
def indexed_forward(
    Q, K, V, Index, Bias, Out, queries, map_size, pixels,
    index_pixel, index_head, index_slot, bias_pixel, bias_head, bias_slot, scale, P: tl.constexpr,
):  # fmt: skip
    steps = index_pixel, index_head, index_slot, bias_pixel, bias_head, bias_slot
    q, at = _queries(Q, queries, map_size, pixels, scale, P)
    query, head, valid, _origin = at
    out, _peak, _share = _attend(q, at, K, V, Index, Bias, steps, pixels, P)
    store_rows(Out, (query * P.heads + head) * P.value_dim, valid, 0, P.value_dim, out)


@triton.jit(do_not_specialize=SIZES + STEPS)
def indexed_backward(
    Q, K, V, Index, Bias, DOut, DQ, DK, DV, DBias, queries, map_size, pixels,
    index_pixel, index_head, index_slot, bias_pixel, bias_head, bias_slot, scale, P: tl.constexpr,
):  # fmt: skip
    steps = index_pixel, index_head, index_slot, bias_pixel, bias_head, bias_slot
    q, at = _queries(Q, queries, map_size, pixels, scale, P)
    query, head, valid, _origin = at
    own = query * P.heads + head
    out, peak, share = _attend(q, at, K, V, Index, Bias, steps, pixels, P)
    dout = load_rows(DOut, own * P.value_dim, valid, 0, P.value_dim, P.value_block).to(tl.float32)
    mean = tl.sum(out * dout, 1)
    dq = tl.zeros([P.rows, P.block], tl.float32)
    for first in range(0, P.count, P.slots):
        logits, k, v, key, filled = _read_slots(q, at, K, V, Index, Bias, steps, pixels, first, P)
        weights = tl.exp(logits - peak[:, None]) * share[:, None]
        dlogits = weights * (tl.sum(dout[:, None, :] * v, 2) - mean[:, None])
        dq += tl.sum(dlogits[:, :, None] * k, 1)
        address, mask = _channels(DK, key, filled, head, P.heads * P.dim, P.dim, P.block)
        tl.atomic_add(address, dlogits[:, :, None] * q[:, None, :], mask, sem="relaxed")
        address, mask = _channels(
            DV, key, filled, head, P.heads * P.value_dim, P.value_dim, P.value_block
        )
        tl.atomic_add(address, weights[:, :, None] * dout[:, None, :], mask, sem="relaxed")
        if DBias is not None:
            store_rows(DBias, own * P.count, valid, first, P.count, dlogits)
    store_rows(DQ, own * P.dim, valid, 0, P.dim, dq * scale)


def _launch(kernel: Any, call: Call, *tensors: Tensor | None) -> None:
    inputs, spacings = zip(*map(pixel_rows, call[:3]), strict=True)
    heads, count, queries = call.q.shape[3], call.listed.shape[4], call.q.shape[:3].numel()
    plan = IndexedPlan(heads, call.q.shape[4], call.v.shape[4], count, *spacings)
    index = call.listed.flatten(0, 2).expand(queries, heads, count)
    bias = None if call.bias is None else call.bias.flatten(0, 2)
    sizes = queries, call.q.shape[1:3].numel(), call.k.shape[1:3].numel()
    steps = *index.stride(), *(index if bias is None else bias).stride()
    grid = (cdiv(queries, plan.rows) * heads,)
    launch(kernel, grid, *inputs, index, bias, *tensors, *sizes, *steps, call.scale, plan)


def _forward(call: Call, _: Tensor) -> Tensor:
    out = call.q.new_empty(call.out_shape)
    _launch(indexed_forward, call, out)
    return out


def empty_gradients(call: Call) -> tuple[Tensor, ...]:
    """A dense dq to fill, and sums for dk and dv."""
    sums = (x.new_zeros(x.shape, dtype=torch.float32) for x in (call.k, call.v))
    return call.q.new_empty(call.q.shape), *sums


def _backward(call: Call, _: Tensor, dout: Tensor) -> tuple[Tensor | None, ...]:
    dbias = None if call.bias is None else call.bias.new_empty(call.bias.shape)
    grads = *empty_gradients(call), dbias
    _launch(indexed_backward, call, dout.contiguous(), *grads)
    return grads


def why_not_atomics(*inputs: Tensor | None) -> str | None:
    if needs_gradient(*inputs) and torch.are_deterministic_algorithms_enabled():
        return "its gradients are summed with atomics, and deterministic algorithms were asked for"
    return None


def _why_not(
    q: Tensor, k: Tensor, v: Tensor, _: Tensor, bias: Tensor | None, *__: Any
) -> str | None:
    reason = why_not_dtype(q.dtype) or why_not_head(q) or why_not_head(v)
    return reason or why_not_atomics(q, k, v, bias)


TRITON.kernel("listed_attention", _why_not, repeatable_gradients=False)(
    indexed_operator("triton", _forward, _backward)
)
