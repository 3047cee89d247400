"""The linear operators in half precision, as differentiable functions over the matrix kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...fusion.padding import Padding
from ...fusion.weights import Linear, Norm
from ...ops.precision import HALF, compute_dtype
from ..eager import dense, first_order
from .backend import RIVALS_TORCH, TRITON, why_not_weights
from .matmul import Product, mlp_forward
from .norm import why_not_norm
from .weights import Parameters, Side

WIDEST_MLP, WIDEST_INPUT = 256, 4096
MISFIT = "the weights don't match the channels"


def _parameters(linear: Linear, norm: Norm | None = None) -> Parameters:
    return Parameters(*linear) if norm is None else Parameters(*linear, norm.weight, norm.bias)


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


def _expansion(x: Tensor, norm: Norm | None, linear: Linear, padding: Padding) -> Product:
    outputs, inputs = linear.weight.shape
    sides, eps = (_stream(inputs, x), Side.of(outputs, padding)), None if norm is None else norm.eps
    return Product(_parameters(linear, norm), *sides, compute_dtype(x), eps)


def _contraction(hidden: Tensor, padding: Padding, linear: Linear, x: Tensor | None) -> Product:
    outputs, inputs = linear.weight.shape
    sides = Side.of(inputs, padding), _stream(outputs, x)
    return Product(_parameters(linear), *sides, compute_dtype(hidden))


def _why_not(x: Tensor, linear: Linear) -> str | None:
    if compute_dtype(x) not in HALF or x.shape[-1] > WIDEST_INPUT:
        return "cuBLAS does this product as well"
    return why_not_weights(x, *linear)


def _why_not_expansion(
    x: Tensor, norm: Norm | None, linear: Linear, padding: Padding
) -> str | None:
    outputs, inputs = linear.weight.shape
    if inputs > x.shape[-1] or outputs % padding.size or (norm and len(norm.weight) != inputs):
        return MISFIT
    if norm is not None and x.dtype != compute_dtype(x):
        return "the norm's input is not in half precision"
    return _why_not(x, linear) or (None if norm is None else why_not_norm(x, norm))


@TRITON.kernel("norm_linear", _why_not_expansion, rivals_torch=RIVALS_TORCH)
def _norm_linear(
    x: Tensor, norm: Norm | None, linear: Linear, padding: Padding
) -> tuple[Tensor, Tensor | None]:
    product = _expansion(x, norm, linear, padding)
    if torch.is_grad_enabled():
        y, x = _NormLinear.apply(product, x.contiguous(), *_parameters(linear, norm))
    else:
        y = product.forward(x.contiguous(), None, None)
    return y, None if norm is None else x


def _why_not_linear_add(
    hidden: Tensor, padding: Padding, _: bool, linear: Linear, x: Tensor | None
) -> str | None:
    outputs, inputs = linear.weight.shape
    fits = inputs == hidden.shape[-1] // padding.padded * padding.size
    return _why_not(hidden, linear) if fits and (x is None or outputs <= x.shape[-1]) else MISFIT


@TRITON.kernel("linear_add", _why_not_linear_add, rivals_torch=RIVALS_TORCH)
def _linear_add(
    hidden: Tensor, padding: Padding, gelu: bool, linear: Linear, x: Tensor | None
) -> Tensor:
    hidden = (F.gelu(hidden) if gelu else hidden).contiguous()
    product = _contraction(hidden, padding, linear, x)
    return _LinearAdd.apply(product, hidden, dense(x), *_parameters(linear))


def _why_not_mlp(x: Tensor, norm: Norm, fc1: Linear, fc2: Linear, padding: Padding) -> str | None:
    if x.shape[-1] > WIDEST_MLP:
        return f"a row of more than {WIDEST_MLP} channels doesn't fit in registers"
    if fc2.weight.shape != fc1.weight.shape[::-1]:
        return MISFIT
    return _why_not_expansion(x, norm, fc1, padding) or _why_not(x, fc2)


@TRITON.kernel("mlp", _why_not_mlp, rivals_torch=RIVALS_TORCH)
def _mlp(x: Tensor, norm: Norm, fc1: Linear, fc2: Linear, padding: Padding) -> Tensor:
    x = x.contiguous()
    products = _expansion(x, norm, fc1, padding), _contraction(x, padding, fc2, x)
    if not torch.is_grad_enabled():
        return mlp_forward(x, *products, (None, None, None))
    return _MLP.apply(*products, x, *_parameters(fc1, norm), *_parameters(fc2))
