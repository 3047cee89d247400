"""Launches the matrix kernels, with tile shapes chosen for an H100."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from . import matmul_kernels as kernels
from .backend import hardware
from .runtime import Constants, block_size, cdiv, launch, splits_for
from .weights import Parameters, Side, gather_gradients, prepare

Kind = Literal["norm", "forward", "mlp", "conv", "input", "weight"]


@dataclass(frozen=True)
class Tile(Constants):
    """A program's results are `rows` × `parts`·`columns`, summed over `depth` terms at a time."""

    rows: int
    parts: int
    columns: int
    depth: int
    warps: int
    stages: int

    def across(self, width: int) -> int:
        return cdiv(width, self.parts * self.columns)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any) -> None:
        launch(kernel, grid, *args, self, num_warps=self.warps, num_stages=self.stages)


def tile_for(kind: Kind, width: int, depth: int, whole_rows: bool = False) -> Tile:
    """The tile for results `width` wide, each a sum of `depth` terms."""
    span = width if whole_rows else cdiv(width, cdiv(width, 192))
    shapes = [(cdiv(span, columns), columns) for columns in (128, 64, 32)]
    parts, columns = min(shapes, key=math.prod) if span > 16 else (1, 16)
    step = 64 if depth % 64 == 0 else min(block_size(depth), 32)
    if parts * columns > 256:
        return Tile(32, parts, columns, 32, 8, 2)
    return {
        "norm": Tile(64, parts, columns, step, 4, 2),
        "forward": Tile(64, parts, columns, step, 4, 2),
        "mlp": Tile(64, parts, columns, 32, 4, 2),
        "conv": Tile(128, parts, columns, step, 8, 3),
        "input": Tile(64, parts, columns, step, 4, 3),
        "weight": Tile(64, parts, columns, 64, 4, 4),
    }[kind]


class Product:
    """One call of a linear layer, after a LayerNorm if there is an `eps`, and its gradients."""

    def __init__(
        self,
        parameters: Parameters,
        inputs: Side,
        outputs: Side,
        dtype: torch.dtype,
        eps: float | None = None,
    ) -> None:
        self.inputs, self.outputs, self.eps = inputs, outputs, eps
        self.matrix, self.bias = prepare(parameters, inputs, outputs, dtype)
        self.norm_dim = 0 if eps is None else inputs.real
        self.shape = (inputs.width, outputs.width, self.norm_dim)

    def forward(self, x: Tensor, residual: Tensor | None, statistics: Tensor | None) -> Tensor:
        x = x.to(self.matrix.dtype)  # not in the kernel: see `dot`
        pixels, like = x.shape[:-1].numel(), self.matrix if residual is None else residual
        y = like.new_empty(*x.shape[:-1], self.outputs.width)
        inputs, outputs, norm_dim = self.shape
        if norm_dim:
            tile = tile_for("norm", outputs, inputs)
            if inputs > (192 if hardware(x.device).roomy else 128):
                tile = replace(tile, parts=1, columns=32 if inputs > 384 else 64)  # so that it fits
            across = tile.across(outputs)
            grid = (splits_for(x, across, 2, cdiv(pixels, tile.rows)), across)
            arguments = (x, self.matrix, self.bias, y, statistics, pixels, self.eps, *self.shape)
            tile.launch(kernels.norm_linear_forward, grid, *arguments)
        else:
            tile = tile_for("forward", outputs, inputs)
            programs = (cdiv(pixels, tile.rows) * tile.across(outputs),)
            tensors = (x, self.matrix, self.bias, residual, y)
            tile.launch(kernels.linear_forward, programs, *tensors, pixels, inputs, outputs)
        return y

    def backward(
        self,
        parameters: Parameters,
        x: Tensor,
        dy: Tensor,
        statistics: Tensor | None = None,
        slope: Tensor | None = None,
        dresidual: Tensor | None = None,
    ) -> tuple[Tensor, Parameters]:
        """The gradient of `x`, times its activation's `slope` if any, and the parameters'."""
        pixels, (inputs, outputs, norm_dim) = x.shape[:-1].numel(), self.shape
        dy = dy.to(self.matrix.dtype).contiguous()
        dresidual = None if dresidual is None else dresidual.contiguous()
        dx, normalised = torch.empty_like(x), torch.empty_like(x) if norm_dim else x.to(dy.dtype)
        tile = tile_for("input", inputs, outputs, whole_rows=norm_dim > 0)
        programs = (cdiv(pixels, tile.rows) * tile.across(inputs),)
        tensors = (dy, self.matrix, slope, x, statistics, dresidual, dx, normalised)
        tile.launch(kernels.input_gradient, programs, *tensors, pixels, *self.shape)

        tile = tile_for("weight", inputs, outputs)
        tiles = (cdiv(outputs, tile.rows), tile.across(inputs))
        splits = splits_for(x, tiles[0] * tiles[1], 1, cdiv(pixels, 4 * tile.depth))
        partial = self.bias.new_empty(splits, outputs, inputs), self.bias.new_empty(splits, outputs)
        arguments = (dy, normalised, *partial, pixels, inputs, outputs)
        tile.launch(kernels.weight_gradient, (*tiles, splits), *arguments)
        return dx, gather_gradients(parameters, self.inputs, self.outputs, *partial)


def mlp_forward(
    x: Tensor, first: Product, second: Product, saved: tuple[Tensor | None, ...]
) -> Tensor:
    """`saved` receives the norm's statistics, and GELU's slope and the hidden layer."""
    y, pixels = torch.empty_like(x), x.shape[:-1].numel()
    tile = tile_for("mlp", first.inputs.width, first.outputs.width, whole_rows=True)
    tensors = (x, first.matrix, first.bias, second.matrix, second.bias, y, *saved)
    programs = (cdiv(pixels, tile.rows),)
    tile.launch(kernels.mlp_forward, programs, *tensors, pixels, first.eps, *first.shape)
    return y
