"""Adds up partial results in a fixed order, several times faster than `sum(0)` at these shapes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .runtime import cdiv, launch, load_rows

ROWS_AT_ONCE = 1024


@triton.jit(do_not_specialize=["rows"])
def _column_sums(X, Y, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    first, lane = tl.program_id(0) * BLOCK, tl.arange(0, ROWS)
    total = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS):
        row = start + lane
        total += load_rows(X, row.to(tl.int64) * WIDTH, row < rows, first, WIDTH, BLOCK)
    column = first + tl.arange(0, BLOCK)
    tl.store(Y + tl.program_id(1) * WIDTH + column, tl.sum(total, 0), column < WIDTH)


def total_of(parts: Tensor) -> Tensor:
    """The float32 sum over the first axis of a dense tensor."""
    rows, width = len(parts), parts.shape[1:].numel()
    splits = min(cdiv(rows, ROWS_AT_ONCE), 256)
    totals = parts.new_empty(splits, *parts.shape[1:], dtype=torch.float32)
    tile = (32, 128) if width > 4096 else (256, 32 // parts.element_size())
    launch(_column_sums, (cdiv(width, tile[1]), splits), parts, totals, rows, width, *tile)
    # Half precision always takes both passes, so a larger image needs no new kernel.
    return totals[0] if splits == 1 and parts.dtype == totals.dtype else total_of(totals)
