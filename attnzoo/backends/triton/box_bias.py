"""The bias of sliding and window attention: the table that the kernels read, and its gradient.

A table by offset is brought to the finer map's pixels, with a margin for masked lanes. A paired
one is cut into a dense block for each slot. In both, an entry's address is linear in the lanes.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .box_plan import BoxPlan
from .runtime import INTERPRETED, block_size, cdiv, launch
from .tiles import gain_of


def table_of(bias: Tensor, plan: BoxPlan) -> Tensor:
    """What `tile_bias` reads."""
    y, x = plan.y, plan.x
    if y.paired:
        bias = bias.unflatten(2, (x.pitch, x.keys)).unflatten(1, (y.pitch, y.keys))
        margins = [(0, -size % axis.tile) for axis in (y, x) for size in (axis.pitch, axis.keys)]
        tiles = [n for a in (y, x) for count in (a.group_tiles, a.visits) for n in (count, a.tile)]
        bias = _padded(bias, margins).reshape(-1, *tiles).permute(0, 1, 3, 5, 7, 2, 4, 6, 8)
        return bias.new_empty(bias.shape, dtype=torch.float32).copy_(bias)
    margins = []
    for dim, axis in enumerate((y, x), 1):
        bias = bias.repeat_interleave(axis.cell, dim) if axis.cell > 1 else bias
        margin = axis.bias_reach - axis.bias_side // 2 * axis.cell
        margins.append((margin - (axis.stride - 1), margin - (axis.other_stride - 1)))
    return _padded(bias.float(), margins).contiguous()


def _padded(x: Tensor, margins: list[tuple[int, int]]) -> Tensor:
    sizes = [size for pair in reversed(margins) for size in pair]
    return F.pad(x, sizes) if any(sizes) else x


def gradient_of(bias: Tensor, partial: Tensor, gain: Tensor | None, plan: BoxPlan) -> Tensor:
    """From `store_patch`'s results: (heads, slots down, slots across, splits, patch)."""
    y, x, splits = plan.y, plan.x, partial.shape[3]
    if y.paired:
        blocks = partial.sum(3) if splits > 1 else partial
        tiles = (y.group_tiles, y.visits, x.group_tiles, x.visits, y.tile, x.tile, y.tile, x.tile)
        blocks = blocks.view(-1, *tiles).permute(0, 1, 5, 2, 7, 3, 6, 4, 8)
        pairs = blocks.reshape(-1, *(n * a.tile for a in (y, x) for n in (a.group_tiles, a.visits)))
        return pairs[:, : y.pitch, : y.keys, : x.pitch, : x.keys].reshape(bias.shape)
    dbias, block = bias.new_empty(bias.shape), min(block_size(x.bias_side), 256)
    programs = (plan.heads * y.bias_side, cdiv(x.bias_side, block))
    launch(bias_gradient, programs, partial, gain, dbias, splits, plan, block)
    return dbias


@triton.jit
def apart(query, key, A: tl.constexpr):
    """Query minus key, in pixels of the finer map."""
    return query * A.stride - key * A.other_stride


@triton.jit
def _distance(qy, qx, ky, kx, P: tl.constexpr):
    """How far a pair's entry is from that of steps 0: in a slot's block, or a table by offset."""
    if P.y.paired:
        distance = ((qy * P.y.tile + ky) * P.x.tile + qx) * P.x.tile + kx
    else:
        distance = apart(qy, ky, P.y) * (2 * P.x.bias_reach + 1) + apart(qx, kx, P.x)
    return distance


@triton.jit
def _lane_distance(row, column, INVERSE: tl.constexpr, P: tl.constexpr):
    query, key = (column, row) if INVERSE else (row, column)
    return _distance(query // P.x.tile, query % P.x.tile, key // P.x.tile, key % P.x.tile, P)


@triton.jit
def _places(query, key, A: tl.constexpr):
    """The slot of a paired bias that holds these two steps, and where they are in their tiles."""
    step = query + A.offset
    first = step // A.pitch * A.other_pitch - (A.other_offset + A.halo)
    query, key = step % A.pitch, tl.minimum(tl.maximum(key - first, 0), A.keys - 1)
    return query // A.tile * A.visits + key // A.tile, query % A.tile, key % A.tile


@triton.jit
def _entry(Bias, head, qy, qx, ky, kx, P: tl.constexpr):
    if P.y.paired:
        slot_y, qy, ky = _places(qy, ky, P.y)
        slot_x, qx, kx = _places(qx, kx, P.x)
        Bias += ((head * P.y.slots + slot_y) * P.x.slots + slot_x).to(tl.int64) * P.patch
    else:
        middle = head * (2 * P.y.bias_reach + 1) + P.y.bias_reach
        Bias += middle * (2 * P.x.bias_reach + 1) + P.x.bias_reach
    return Bias + _distance(qy, qx, ky, kx, P)


@triton.jit
def tile_bias(Bias, head, qy, qx, ky, kx, INVERSE: tl.constexpr, P: tl.constexpr):
    """The (64, 64) bias between the tiles at these steps. If `INVERSE`, its rows are keys."""
    row, column = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    if INVERSE and P.straddles:
        qy, qx = qy + column // P.x.tile, qx + column % P.x.tile
        entry = _entry(Bias, head, qy, qx, ky + row // P.x.tile, kx + row % P.x.tile, P)
    else:
        # Split as a tensor core spreads a tile: the second part is a constant in each register.
        by_thread = _lane_distance(row & 55, column & 6, INVERSE, P)
        by_register = _lane_distance(row & 8, column & 57, INVERSE, P)
        entry = _entry(Bias, head, qy, qx, ky, kx, P) + by_thread + by_register.to(tl.int64)
    if INTERPRETED:
        bias = tl.load(entry)
    else:
        # `tl.load` would stage this through shared memory. The table stays in a cache instead.
        bias = tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=r,l", [entry.to(tl.int64)], tl.float32, True, 1
        )
    return bias


@triton.jit
def _fold(slot, A: tl.constexpr):
    """Takes each (query, key) along one axis of a slot to its offset, counted from the least."""
    pair = tl.arange(0, A.tile * A.tile)[:, None]
    pixels = apart(pair // A.tile, pair % A.tile - (A.tile - 1), A)
    if A.cell > 1:
        pixels += (A.first_patch % A.cell + (A.slots * A.cell - slot) * A.tile) % A.cell
    return (pixels // A.cell == tl.arange(0, A.patch)[None, :]).to(tl.float32)


@triton.jit
def store_patch(Patch, total, slot_y, slot_x, DTYPE: tl.constexpr, P: tl.constexpr):
    """Stores a slot's (64, 64) gradient. For a table by offset, its diagonals are summed first."""
    if P.y.paired:
        tl.store(Patch + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :], total)
    else:
        TALL: tl.constexpr = P.y.tile
        WIDE: tl.constexpr = P.x.tile
        PRECISION: tl.constexpr = "tf32x3" if DTYPE.is_fp32() else "tf32"
        by_axis = total.reshape(TALL, WIDE, TALL, WIDE).permute(0, 2, 1, 3)
        by_axis = by_axis.reshape(TALL * TALL, WIDE * WIDE)
        by_x = tl.trans(tl.dot(by_axis, _fold(slot_x, P.x), input_precision=PRECISION))
        Patch += tl.arange(0, P.y.patch)[None, :] * P.x.patch + tl.arange(0, P.x.patch)[:, None]
        tl.store(Patch, tl.dot(by_x, _fold(slot_y, P.y), input_precision=PRECISION))


@triton.jit
def _nth_patch(entry, n, A: tl.constexpr):
    """The nth of the `cell` + 1 slots whose patch may hold a table's entry, and its place there."""
    pixels = (entry - A.bias_side // 2 + 1) * A.cell - 1 - A.first_patch
    within = (pixels & (A.tile - 1)) + n * A.tile
    slot = (within - pixels) // A.tile
    return slot, within // A.cell, (slot >= 0) & (slot < A.slots)


@triton.jit(do_not_specialize=["splits"])
def bias_gradient(Partial, Gain, DBias, splits, P: tl.constexpr, BLOCK: tl.constexpr):
    """Gathers a row of the gradient of a table by offset, from the patches, which overlap."""
    head, row = tl.program_id(0) // P.y.bias_side, tl.program_id(0) % P.y.bias_side
    column, split = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 32)[:, None]
    total = tl.zeros([32, BLOCK], tl.float32)
    for first in range(0, splits, 32):
        for n in tl.range((P.y.cell + 1) * (P.x.cell + 1), loop_unroll_factor=4):
            slot_y, y, has_y = _nth_patch(row, n // (P.x.cell + 1), P.y)
            slot_x, x, has_x = _nth_patch(column[None, :], n % (P.x.cell + 1), P.x)
            patch = ((head * P.y.slots + slot_y) * P.x.slots + slot_x) * splits + first + split
            entry = Partial + patch * P.patch + y * P.x.patch + x
            total += tl.load(entry, has_y & has_x & (first + split < splits), other=0.0)
    DBias += tl.program_id(0) * P.x.bias_side + column
    tl.store(DBias, tl.sum(total, 0) * gain_of(Gain), column < P.x.bias_side)
