"""`group_attention`, on the kernels of box attention: a pixel's orientations lie side by side."""

from functools import lru_cache

import torch
from torch import Tensor

from ...ops.box import Box
from .attention import tiled_attention
from .backend import CPU, why_not_float32
from .simd import LANES
from .tile_layout import TILE, Axis, TileLayout, box_tiling


@lru_cache(64)
def _tiling(window: int, count: int, height: int, width: int) -> TileLayout:
    """Of a map that is `count` times as wide. A tile holds TILE orientations of TILE rows."""
    box, side = Box(window, True), 2 * window - 1
    plain = box_tiling(box, height, width, torch.float32, True)
    query = torch.arange(0, width * count, TILE, device="cpu")
    pixel, part, keys = query // count, query % count // TILE, min(window, width) * count
    first = box.first_key(pixel, pixel[-1] + 1)
    # The bias has a column for each part of a pixel, offset, and orientation of the key.
    place = (part * side + box.bias_index(pixel, first) + 1) * count - TILE
    runs = query, torch.full_like(query, TILE), first * count, torch.full_like(query, keys)
    tiles = torch.stack([*runs, place, first * count % keys], 1)
    starts = torch.zeros(len(tiles), LANES, dtype=torch.float32, device="cpu")

    column = torch.arange(count // TILE * side * count, device="cpu")[:, None]
    own = column // (side * count) * TILE + torch.arange(LANES, device="cpu") % TILE
    turn = (count - 1 - column - own) % count
    row = plain.bias_index[:, :1] // side
    return plain._replace(
        columns=Axis(len(tiles), tiles, starts, window * count),
        most_keys=(*plain.most_keys[:2], keys),
        bias_index=((turn * count + own) * side + row) * side + column // count % side,
        lead=(window // 2 + 1) * count,
    )


def _why_not(q: Tensor, k: Tensor, v: Tensor, biases: Tensor, _: float) -> str | None:
    if reason := why_not_float32(q, k, v, biases):
        return reason
    count, side = q.shape[3], biases.shape[-1]
    fits = q.shape == k.shape == v.shape and biases.shape == (count, *q.shape[3:5], side, side)
    return None if fits and count % TILE == 0 else "the shapes don't match, or fill no tile"


@CPU.kernel("group_attention", _why_not)
def _run(q: Tensor, k: Tensor, v: Tensor, biases: Tensor, scale: float) -> Tensor:
    tiling = _tiling((biases.shape[-1] + 1) // 2, q.shape[3], q.shape[1], q.shape[2])
    queries, keys, values = (x.flatten(2, 3) for x in (q, k, v))
    return tiled_attention(queries, keys, values, biases.movedim(2, 0), scale, tiling).view(q.shape)
