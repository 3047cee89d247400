"""A linear layer's weights in the form that the matrix kernels read, and their gradients back.

That form is padded, in half precision, and has the preceding LayerNorm folded in. It is made anew
on each call, in one launch, so it can never be stale.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...fusion.padding import Padding
from .runtime import Constants, block_size, cdiv, launch, unpadded
from .sums import total_of


@dataclass(frozen=True)
class Side(Constants):
    """The inputs or the outputs of a layer: `real` channels, in padded groups."""

    real: int
    size: int
    padded: int

    @classmethod
    def of(cls, real: int, padding: Padding) -> "Side":
        return cls(real, *padding)

    @property
    def width(self) -> int:
        return self.real // self.size * self.padded


class Parameters(NamedTuple):
    """A linear layer's, and those of the LayerNorm before it."""

    weight: Tensor
    bias: Tensor | None
    gain: Tensor | None = None
    shift: Tensor | None = None


@triton.jit
def _prepare(
    Weight, Bias, Gain, Shift, Matrix, Offset,
    IN: tl.constexpr, OUT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    i, real_row = unpadded(row, OUT.size, OUT.padded, OUT.real)
    j, real_column = unpadded(column, IN.size, IN.padded, IN.real)
    entry, real = Weight + i[:, None] * IN.real + j, real_row[:, None] & real_column
    weight = tl.load(entry, real, other=0.0).to(tl.float32)
    bias = tl.zeros([ROWS], tl.float32) if Bias is None else tl.load(Bias + i, real_row, other=0.0)
    if Gain is not None:
        scaled = weight * tl.load(Gain + j, real_column, other=0.0)
        if Shift is not None:
            bias += tl.sum(weight * tl.load(Shift + j, real_column, other=0.0), 1)
        # Rows that sum to zero subtract the input's mean by themselves.
        weight = tl.where(real, scaled - tl.sum(scaled, 1)[:, None] / IN.real, 0.0)
    inside = (row < OUT.width)[:, None] & (column < IN.width)
    tl.store(Matrix + row[:, None] * IN.width + column, weight, inside)
    tl.store(Offset + row, bias, row < OUT.width)


def prepare(
    parameters: Parameters, inputs: Side, outputs: Side, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The (outputs, inputs) matrix, and the float32 bias."""
    matrix = parameters.weight.new_empty(outputs.width, inputs.width, dtype=dtype)
    offset = matrix.new_empty(outputs.width, dtype=torch.float32)
    block = block_size(inputs.width)
    rows = max(256 // block, 1)  # a warp for each row, so that its sums stay in registers
    arguments = (*parameters, matrix, offset, inputs, outputs, rows, block)
    launch(_prepare, (cdiv(outputs.width, rows),), *arguments, num_warps=1 if block <= 512 else 4)
    return matrix, offset


@triton.jit(do_not_specialize=["splits"])
def _gather(
    Weight, Gain, Shift, Products, Sums, DWeight, DBias, DNorm, splits,
    IN: tl.constexpr, OUT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    i, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = i // OUT.size * OUT.padded + i % OUT.size
    products, sums = tl.zeros([32, BLOCK], tl.float32), tl.zeros([32], tl.float32)
    for first in range(0, splits, 32):
        split = first + tl.arange(0, 32)
        line, exists = split * OUT.width + row, split < splits
        inside = exists[:, None] & (column < IN.width)[None, :]
        products += tl.load(
            Products + line[:, None] * IN.width + column[None, :], inside, other=0.0
        )
        sums += tl.load(Sums + line, exists, other=0.0)
    grad, bias_grad = tl.sum(products, 0), tl.sum(sums)
    j, real = unpadded(column, IN.size, IN.padded, IN.real)
    if Gain is not None:
        weight = tl.load(Weight + i * IN.real + j, real, other=0.0)
        tl.store(DNorm + i * 2 * IN.real + j, weight * grad, real)
        tl.store(DNorm + (i * 2 + 1) * IN.real + j, weight * bias_grad, real)
        grad *= tl.load(Gain + j, real, other=0.0)
    if Shift is not None:
        grad += bias_grad * tl.load(Shift + j, real, other=0.0)
    tl.store(DWeight + i * IN.real + j, grad, real)
    if DBias is not None:
        tl.store(DBias + i, bias_grad, tl.program_id(1) == 0)


def gather_gradients(
    parameters: Parameters, inputs: Side, outputs: Side, products: Tensor, sums: Tensor
) -> Parameters:
    """The gradients of `parameters`, from partial sums over pixels of dyᵀ·x and of dy."""
    weight, bias, gain, shift = parameters
    dweight, dbias = torch.empty_like(weight), None if bias is None else torch.empty_like(bias)
    dnorm = None if gain is None else sums.new_empty(outputs.real, 2, inputs.real)
    block = min(block_size(inputs.width), 256)
    tensors = (weight, gain, shift, products, sums, dweight, dbias, dnorm)
    programs = (outputs.real, cdiv(inputs.width, block))
    launch(_gather, programs, *tensors, len(sums), inputs, outputs, block)
    if dnorm is None:
        return Parameters(dweight, dbias)
    dgain, dshift = total_of(dnorm)
    return Parameters(dweight, dbias, dgain, None if shift is None else dshift)
