"""The linear operators in half precision, as differentiable functions over the matrix kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops.dispatch import FastPath
from ...ops.linear import is_plain
from ...ops.padding import Padding
from ...ops.precision import HALF, compute_dtype
from ..eager import first_order
from .matmul import Product, mlp_forward
from .norm import why_not_norm
from .runtime import why_not_kernel, why_not_weights
from .weights import Parameters, Side

WIDEST_MLP, WIDEST_INPUT = 256, 4096


def _parameters(linear: Any, norm: Any = None) -> Parameters:
    return Parameters(
        linear.weight, linear.bias, *(() if norm is None else (norm.weight, norm.bias))
    )


def _stream(dim: int, x: Tensor | None) -> Side:
    return Side(dim, dim, dim if x is None else x.shape[-1])


def _new_statistics(x: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], 2, dtype=torch.float32)


class _NormLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, product: Product, x: Tensor, *parameters: Any) -> tuple[Tensor, Tensor]:
        statistics = _new_statistics(x) if product.norm_dim else None
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, statistics, *parameters)
        ctx.product = product
        return product.forward(x, None, statistics), x

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor | None, dresidual: Tensor | None) -> tuple[Any, ...]:
        x, statistics, *parameters = ctx.saved_tensors
        if dy is None:
            return None, dresidual, *(None for _ in parameters)
        dx, grads = ctx.product.backward(
            Parameters(*parameters), x, dy, statistics, None, dresidual
        )
        return None, dx, *grads


class _LinearAdd(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, product: Product, hidden: Tensor, x: Tensor | None, *parameters: Any
    ) -> Tensor:
        ctx.save_for_backward(hidden, *parameters)
        ctx.product = product
        return product.forward(hidden, x, None)

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        hidden, *parameters = ctx.saved_tensors
        dhidden, grads = ctx.product.backward(Parameters(*parameters), hidden, dy)
        return None, dhidden, dy if ctx.needs_input_grad[2] else None, *grads


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Product, second: Product, x: Tensor, *parameters: Any) -> Tensor:
        hidden = (x.new_empty(*x.shape[:-1], first.outputs.width) for _ in range(2))
        saved = (_new_statistics(x), *hidden)
        ctx.save_for_backward(x, *saved, *parameters)
        ctx.products = first, second
        return mlp_forward(x, first, second, saved)

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        x, statistics, slope, hidden, *parameters = ctx.saved_tensors
        first, second = ctx.products
        dhidden, late = second.backward(Parameters(*parameters[4:]), hidden, dy, None, slope)
        dx, early = first.backward(Parameters(*parameters[:4]), x, dhidden, statistics, None, dy)
        return None, None, dx, *early, *late


def _expansion(x: Tensor, norm: Any, linear: Any, dim: int, padding: Padding) -> Product:
    sides = _stream(dim, x), Side.of(linear.out_features, padding)
    return Product(_parameters(linear, norm), *sides, compute_dtype(x), norm and norm.eps)


def _contraction(hidden: Tensor, padding: Padding, linear: Any, x: Tensor | None) -> Product:
    sides = Side.of(linear.in_features, padding), _stream(linear.out_features, x)
    return Product(_parameters(linear), *sides, compute_dtype(hidden))


def _norm_linear(
    x: Tensor, norm: Any, linear: Any, dim: int, padding: Padding
) -> tuple[Tensor, Tensor]:
    product = _expansion(x, norm, linear, dim, padding)
    if not torch.is_grad_enabled():
        return product.forward(x.contiguous(), None, None), x
    return _NormLinear.apply(product, x.contiguous(), *_parameters(linear, norm))


def _linear_add(
    hidden: Tensor, padding: Padding, gelu: bool, linear: Any, x: Tensor | None
) -> Tensor:
    hidden = (F.gelu(hidden) if gelu else hidden).contiguous()
    product, x = _contraction(hidden, padding, linear, x), None if x is None else x.contiguous()
    return _LinearAdd.apply(product, hidden, x, *_parameters(linear))


def _mlp(x: Tensor, norm: Any, fc1: Any, fc2: Any, dim: int, padding: Padding) -> Tensor:
    x = x.contiguous()
    products = _expansion(x, norm, fc1, dim, padding), _contraction(x, padding, fc2, x)
    if not torch.is_grad_enabled():
        return mlp_forward(x, *products, (None, None, None))
    return _MLP.apply(*products, x, *_parameters(fc1, norm), *_parameters(fc2))


def _why_not(x: Tensor, norm: Any, linear: Any, inputs: int) -> str | None:
    dtype = compute_dtype(x)
    if reason := why_not_kernel(x):
        return reason
    if dtype not in HALF or x.shape[-1] > WIDEST_INPUT:
        return "cuBLAS does this product as well"
    if not is_plain(linear, nn.Linear) or linear.in_features != inputs:
        return "the linear layer is customised"
    if norm is not None and x.dtype != dtype:
        return "the norm's input is not in half precision"
    return (None if norm is None else why_not_norm(x, norm, inputs)) or why_not_weights(x, linear)


def _why_not_mlp(
    x: Tensor, norm: Any, fc1: Any, fc2: Any, dim: int, padding: Padding
) -> str | None:
    if x.shape[-1] > WIDEST_MLP:
        return f"a row of more than {WIDEST_MLP} channels doesn't fit in registers"
    return _why_not(x, norm, fc1, dim) or _why_not(x, None, fc2, fc1.out_features)


norm_linear = FastPath(_norm_linear, lambda x, norm, linear, dim, _: _why_not(x, norm, linear, dim))
linear_add = FastPath(
    _linear_add,
    lambda hidden, padding, _, linear, x: _why_not(
        hidden, None, linear, hidden.shape[-1] // padding.padded * padding.size
    ),
)
mlp = FastPath(_mlp, _why_not_mlp)
