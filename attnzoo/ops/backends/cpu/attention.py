"""`box_attention`: prepares what the attention kernels need, and launches them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...box import Box
from ...dispatch import FastPath
from ...precision import wide_dtype
from ..custom_op import box_operator
from . import attention_kernels as kernels
from .launch import Scratch, on_huge_pages, strided, sum_in_order
from .simd import LANES, whole_vectors
from .tiling import TILE, Tiling, box_tiling

CACHED = 2**21  # bytes of queries, below which a prefetch costs more than it saves


def make_job(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, scale: float, tiling: Tiling
) -> kernels.Job:
    """All but the bands. Half precision is widened here."""
    dtype, (heads, size) = wide_dtype(q), q.shape[3:]
    padded, (band_rows, rows, columns) = whole_vectors(size), tiling.most_keys
    if bias is None:
        side, by_lane = 0, q.new_zeros(LANES, dtype=dtype)
    else:
        table = F.pad(bias.to(dtype), (TILE - 1,) * 4)
        by_lane = table.unfold(1, TILE, 1).unfold(2, TILE, 1).contiguous()
        side = by_lane.shape[1]
    strip, tile = Scratch(band_rows * columns * padded, dtype), Scratch(LANES * padded, dtype)
    # Narrow heads come into the cache with their neighbours, and a small map is there already.
    lead = box.window // 2 + TILE if box.sliding else box.window
    return kernels.Job(
        q=strided(q.to(dtype)),
        k=strided(k.to(dtype)),
        v=strided(v.to(dtype)),
        rows=tiling.rows,
        columns=tiling.columns,
        bands=None,
        band_count=0,
        widest=columns,
        heads=heads,
        size=size,
        padded=padded,
        window=box.window,
        dilation=box.dilation,
        lead=lead if size >= LANES and q.nbytes > CACHED else 0,
        scale=float(scale),
        bias=by_lane,
        side=side,
        keys=strip,
        values=strip,
        queries=tile,
        lanes=tile,
        weights=Scratch(rows * columns * LANES, dtype),
        masks=Scratch(columns * LANES, dtype),
    )


def _per_query(x: Tensor) -> tuple[object, ...]:
    """(B, heads, H, W) as a map with one channel."""
    return x, *x.permute(0, 2, 3, 1).stride()


def attend(job: kernels.Job, bands: Tensor, out: Tensor, lse: Tensor) -> None:
    totals = torch.empty_like(lse)
    job = job._replace(bands=bands, band_count=len(bands))
    tasks = len(out) * len(bands) * job.heads
    kernels.forward(tasks, job, strided(out), _per_query(lse), _per_query(totals))
    lse += totals.log_()


def differentiate(
    job: kernels.Job, tiling: Tiling, dout: Tensor, dlse: Tensor | None, *grads: Tensor
) -> Tensor:
    """Fills dq and adds to dk and dv. Returns the gradient of the padded bias."""
    batch, height, width, heads, _ = dout.shape
    dlse = dout.new_zeros(()).expand(batch, heads, height, width) if dlse is None else dlse
    given, side = (strided(dout), _per_query(dlse)), job.side + TILE - 1
    by_lane = Scratch(job.side**2 * LANES, dout.dtype)
    scratch = (job.keys, job.values, job.queries, job.weights, by_lane)
    dbias = dout.new_zeros(heads, side, side)
    for bands in tiling.rounds:
        tables = dout.new_zeros(batch * len(bands), heads, side, side)
        job = job._replace(bands=bands, band_count=len(bands))
        kernels.backward(len(tables) * heads, job, given, (*map(strided, grads), tables), scratch)
        dbias += sum_in_order(tables, side)
    return dbias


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
    tiling = box_tiling(box, q.shape[1], q.shape[2], lse.dtype)
    wide = on_huge_pages(out).to(lse.dtype)
    attend(make_job(q, k, v, bias, box, scale, tiling), tiling.bands, wide, lse)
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
    dqkv: Tensor,
) -> Tensor | None:
    tiling = box_tiling(box, q.shape[1], q.shape[2], lse.dtype)
    job, wide = (
        make_job(q, k, v, bias, box, scale, tiling),
        on_huge_pages(dqkv).zero_().to(lse.dtype),
    )
    dbias = differentiate(job, tiling, dout.to(lse.dtype), dlse, *wide.unbind(3))
    dqkv.copy_(wide)
    return None if bias is None else F.pad(dbias, (1 - TILE,) * 4)


box_attention = FastPath(box_operator("cpu", _box_forward, _box_backward))
