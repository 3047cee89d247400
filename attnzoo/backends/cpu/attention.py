"""Prepares what the attention kernels need, and launches them, for a box or any other tiling."""

from typing import Any

import torch
from torch import Tensor

from ...ops.box import Box
from ...ops.precision import wide_dtype
from ..custom_op import box_operator, dense_heads, empty_results
from ..eager import first_order
from . import attention_kernels as kernels
from .backend import CPU
from .launch import Scratch, new, on_huge_pages, sum_in_order
from .patches import HeadMap, head_map
from .simd import LANES
from .tile_layout import TileLayout, box_tiling

CACHED = 2**21  # bytes of queries, below which a prefetch costs more than it saves


def _job(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, tiling: TileLayout
) -> kernels.AttentionJob:
    """All but the bands. Half precision is widened here."""
    dtype, heads = wide_dtype(q), q.shape[3]
    (band_rows, rows, columns), index = tiling.most_keys, tiling.bias_index
    if bias is None:
        by_lane = q.new_zeros(LANES, dtype=dtype)
    else:
        by_lane = bias.to(dtype).flatten(1).gather(1, index.expand(heads, -1))
    queries, keys, values = (head_map(x.to(dtype)) for x in (q, k, v))
    tile = Scratch(LANES * max(keys.padded, values.padded), dtype)
    return kernels.AttentionJob(
        q=queries,
        k=keys,
        v=values,
        rows=tiling.rows,
        columns=tiling.columns,
        bands=None,
        band_count=0,
        widest=columns,
        heads=heads,
        masked=tiling.masked,
        shared=tiling.shared,
        # Narrow heads come into the cache with their neighbours, and a small map is there already.
        ahead=tiling.ahead if values.size >= LANES and q.nbytes > CACHED else 0,
        scale=float(scale),
        bias=by_lane,
        bias_size=index.numel(),
        keys=Scratch(band_rows * columns * keys.padded, dtype),
        values=Scratch(band_rows * columns * values.padded, dtype),
        queries=tile,
        lanes=tile,
        weights=Scratch(rows * columns * LANES, dtype),
        masks=Scratch(columns * LANES, dtype),
    )


def _per_query(x: Tensor) -> HeadMap:
    """(B, heads, H, W) as a map with one channel."""
    return head_map(x.permute(0, 2, 3, 1)[..., None])


def _attend(
    job: kernels.AttentionJob,
    bands: Tensor,
    out: Tensor,
    lse: Tensor,
    branch: kernels.Branch | None = None,
) -> None:
    branch = branch or kernels.Branch(0, 1.0, *[out] * 4)  # unread, but of the right type
    totals = torch.empty_like(lse)
    job = job._replace(bands=bands, band_count=len(bands))
    tasks = len(out) * len(bands) * job.heads
    kernels.forward(tasks, job, branch, head_map(out), _per_query(lse), _per_query(totals))
    lse += totals.log_()


def _differentiate(
    job: kernels.AttentionJob,
    tiling: TileLayout,
    bias: Tensor | None,
    dout: Tensor,
    dlse: Tensor | None,
    *grads: Tensor,
) -> Tensor | None:
    """Fills dq, dk and dv. Returns the gradient of the bias."""
    if tiling.shared:
        for grad in grads[1:]:
            grad.zero_()
    batch, height, width, heads, _ = dout.shape
    dlse = dout.new_zeros(()).expand(batch, heads, height, width) if dlse is None else dlse
    maps = (head_map(dout), _per_query(dlse)), tuple(map(head_map, grads))
    scratch = (job.keys, job.values, job.queries, job.weights, Scratch(job.bias_size, dout.dtype))
    entries = 0 if bias is None else bias[0].numel()
    dbias = dout.new_zeros(heads, entries)
    for bands in tiling.rounds:
        tables = dout.new_zeros(batch * len(bands), heads, entries)
        job = job._replace(bands=bands, band_count=len(bands))
        tasks = len(tables) * heads
        kernels.backward(tasks, job, *maps, (tables, entries, tiling.bias_index), scratch)
        dbias += sum_in_order(tables, entries)
    return None if bias is None else dbias.view(bias.shape)


def tiled_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    scale: float,
    tiling: TileLayout,
    branch: kernels.Branch | None = None,
) -> Tensor:
    """`tiled_attention` on dense heads, without gradients."""
    out, lse = map(on_huge_pages, empty_results(q, k, v))
    _attend(_job(q, k, v, bias, scale, tiling), tiling.bands, out, lse, branch)
    return out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        scale: float,
        tiling: TileLayout,
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, bias)
        ctx.scale, ctx.tiling = scale, tiling
        return tiled_forward(q, k, v, bias, scale, tiling)

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias = ctx.saved_tensors
        grads = new(q, *q.shape), new(k, *k.shape), new(v, *v.shape)
        job = _job(q, k, v, bias, ctx.scale, ctx.tiling)
        dbias = _differentiate(job, ctx.tiling, bias, dense_heads(dout), None, *grads)
        return *grads, dbias, None, None


def tiled_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, tiling: TileLayout
) -> Tensor:
    """Each query attends to the keys that `tiling` gives it, in float32."""
    return _Attention.apply(*map(dense_heads, (q, k, v)), bias, scale, tiling)


def _box_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    box: Box,
    scale: float,
    out: Tensor,
    lse: Tensor,
) -> None:
    tiling = box_tiling(box, q.shape[1], q.shape[2], lse.dtype, bias is not None)
    wide = on_huge_pages(out).to(lse.dtype)
    _attend(_job(q, k, v, bias, scale, tiling), tiling.bands, wide, lse)
    out.copy_(wide)


def _box_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    box: Box,
    scale: float,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    grads: tuple[Tensor, ...],
) -> Tensor | None:
    tiling = box_tiling(box, q.shape[1], q.shape[2], lse.dtype, bias is not None)
    wide = [x if x.dtype == lse.dtype else new(lse, *x.shape) for x in map(on_huge_pages, grads)]
    job = _job(q, k, v, bias, scale, tiling)
    dbias = _differentiate(job, tiling, bias, dout.to(lse.dtype), dlse, *wide)
    for grad, found in zip(grads, wide, strict=True):
        grad.copy_(found)
    return dbias


CPU.kernel("box_attention")(box_operator("cpu", _box_forward, _box_backward))
