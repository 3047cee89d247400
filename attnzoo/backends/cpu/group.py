"""`group_attention`, on the kernels of box attention: a pixel's orientations lie side by side."""

from functools import lru_cache

import torch
from torch import Tensor

from ...ops.box import Box, Span
from .attention import tiled_attention
from .backend import CPU, why_not_float32
from .tile_layout import TILE, TileLayout, Tiles, box_tiles, layout_of


@lru_cache(64)
def _tiling(window: int, count: int, height: int, width: int) -> TileLayout:
    """Of a map that is `count` times as wide. A tile holds TILE orientations of TILE rows."""
    span = Span(window, True)
    side, rows = span.bias_side, box_tiles(span, height, 0)
    query = torch.arange(0, width * count, TILE, device="cpu")
    pixel, keys = query // count, min(window, width) * count
    first = span.first_key(pixel, pixel[-1] + 1) * count
    every = torch.ones_like(query)
    runs = query, every * TILE, first, every * keys, first % keys, first + keys
    # The bias is (orientation of the key from the query's, of the query, row, column).
    key = first[:, None, None] + torch.arange(keys, device="cpu")[:, None]
    own = query[:, None, None] % count + torch.arange(TILE, device="cpu")
    table = (key - own) % count * count + own
    entries = table * side**2 + span.bias_index(pixel[:, None, None], key // count)
    columns = Tiles(torch.stack(runs, 1), torch.zeros_like(own[:, 0]), entries)
    box = Box(span, Span(window * count, True))
    return layout_of(box, [rows], [columns], (height, width * count), torch.float32, side)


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
