"""Turns channels first into channels last and back, which torch does one element at a time."""

from typing import Any

import torch
from torch import Tensor

from .launch import Kernel, Scratch, new
from .simd import LANES, load, load_first, store, store_first, transpose

BAND = 4 * LANES


@Kernel
def _transpose(task, arguments):
    """A band of each (rows, columns) matrix, cut across the longer of the two."""
    x, y, rows, columns, bands, square = arguments[0]
    start, band = task // bands * rows * columns, task % bands * BAND
    top, bottom = (band, min(band + BAND, rows)) if rows > columns else (0, rows)
    left, right = (0, columns) if rows > columns else (band, min(band + BAND, columns))
    for i in range(top, bottom, LANES):
        for j in range(left, right, LANES):
            source, target = x + (start + i * columns + j), y + (start + j * rows + i)
            if i + LANES <= rows and j + LANES <= columns:
                transpose(target, rows, source, columns)
                continue
            for k in range(min(LANES, rows - i)):
                store(square + k * LANES, load_first(source + k * columns, columns - j))
            transpose(square, LANES, square, LANES)
            for k in range(min(LANES, columns - j)):
                store_first(target + k * rows, rows - i, load(square + k * LANES))


class Transpose(torch.autograd.Function):
    """`x.mT.contiguous()`, of a batch of matrices."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        batch, rows, columns = x.shape
        y, bands = new(x, batch, columns, rows), -(-max(rows, columns) // BAND)
        _transpose(batch * bands, x.contiguous(), y, rows, columns, bands, Scratch(LANES * LANES))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return Transpose.apply(dy)
