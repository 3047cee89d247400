"""Launches the matrix kernels, with tile shapes that were tuned on an H100."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import matmul_kernels as kernels
from .runtime import Constants, block_size, cdiv, launch, splits_for
from .weights import Parameters, Side, gather_gradients, prepare

TUNE: dict[str, Any] = {}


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


def tile_for(kind: str, width: int, depth: int, whole_rows: bool = False) -> Tile:
    if (kind, width, depth) in TUNE:
        return Tile(*TUNE[kind, width, depth][:6])
    span = width if whole_rows else cdiv(width, cdiv(width, 192))
    shapes = [(cdiv(span, columns), columns) for columns in (128, 64, 32, 16)[: 3 if span > 16 else 4]]
    parts, columns = min(shapes, key=lambda shape: shape[0] * shape[1])
    step = 64 if depth % 64 == 0 else min(block_size(depth), 32)
    if kind == "weight":
        return Tile(64, parts, columns, 64, 4, 4)
    if kind == "norm":
        return Tile(64, parts, columns, step, 4, 2) if depth <= 192 else Tile(64, 1, 64, step, 4, 2)
    if parts * columns > 256:
        return Tile(32, parts, columns, 32, 8, 2)
    if kind == "mlp":
        return Tile(64, parts, columns, 32, 4, 2)
    if kind == "conv":
        return Tile(128, parts, columns, step, 8, 3)
    return Tile(64, parts, columns, step, 4, 2 if kind == "forward" else 3)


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
        pixels, like = x.shape[:-1].numel(), self.matrix if residual is None else residual
        y = like.new_empty(*x.shape[:-1], self.outputs.width)
        inputs, outputs, norm_dim = self.shape
        if norm_dim:
            tile = tile_for("norm", outputs, inputs)
            waves, gram, tma = TUNE.get(("norm", outputs, inputs), (2, 0, 0))[-3:]
            splits = splits_for(x, tile.across(outputs), waves, cdiv(pixels, tile.rows))
            from triton.tools.tensor_descriptor import TensorDescriptor
            to = TensorDescriptor.from_tensor(y.view(pixels, outputs), [tile.rows, tile.columns]) if tma else y
            arguments = (x, self.matrix, self.bias, to, statistics, pixels, self.eps, *self.shape, gram, tma)
            tile.launch(kernels.norm_linear_forward, (splits, tile.across(outputs)), *arguments)
        else:
            tile = tile_for("forward", outputs, inputs)
            programs = (cdiv(pixels, tile.rows) * tile.across(outputs),)
            arguments = (x, self.matrix, self.bias, residual, y, pixels, inputs, outputs)
            tile.launch(kernels.linear_forward, programs, *arguments)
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
        """The gradient of `x`, times the `slope` of the activation that made it, and the parameters'."""
        pixels, (inputs, outputs, norm_dim) = x.shape[:-1].numel(), self.shape
        dy = dy.to(self.matrix.dtype).contiguous()
        dresidual = None if dresidual is None else dresidual.contiguous()
        dx, normalised = torch.empty_like(x), torch.empty_like(x) if norm_dim else x
        tile = tile_for("input", inputs, outputs, whole_rows=norm_dim > 0)
        programs = (cdiv(pixels, tile.rows) * tile.across(inputs),)
        tensors = (dy, self.matrix, slope, x, statistics, dresidual, dx, normalised)
        tile.launch(kernels.input_gradient, programs, *tensors, pixels, *self.shape)

        tile = tile_for("weight", inputs, outputs)
        tiles = (cdiv(outputs, tile.rows), tile.across(inputs))
        waves = TUNE.get(("weight", inputs, outputs), (1,))[-1]
        splits = splits_for(x, tiles[0] * tiles[1], waves, cdiv(pixels, 4 * tile.depth))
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
