"""`norm_linear`, `linear_add` and `mlp`, in float32."""

from typing import Any

import torch
from torch import Tensor

from ...fusion.padding import Padding
from ...fusion.weights import Linear, Norm
from ..eager import dense, first_order
from . import linear_kernels as kernels
from .backend import CPU, why_not_float32
from .launch import Scratch, new, share_count, sum_in_order
from .linear_kernels import Before, Layer
from .product import PANEL, STRIP
from .simd import LANES, whole_vectors

NO_LAYER = Layer(0, 0, Before(), None, None, None, None)


def packed_layer(
    before: Before,
    gain: Tensor | None,
    shift: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    backward: bool = False,
) -> Layer:
    outputs, inputs = weight.shape
    depth, columns = (outputs, inputs) if backward else (inputs, outputs)
    panels = weight.new_empty(-(-columns // PANEL), whole_vectors(depth), PANEL)
    square = Scratch(LANES * LANES)
    kernels.pack(len(panels), weight.contiguous(), depth, columns, not backward, panels, square)
    return Layer(inputs, outputs, before, dense(gain), dense(shift), panels, dense(bias))


def layer_scratch(*layers: Layer) -> tuple[Scratch, Scratch]:
    """What `apply_layer` needs for any of these."""
    widest = whole_vectors(max(layer.inputs for layer in layers))
    return Scratch(STRIP * widest), Scratch(STRIP * PANEL)


def _run(x: Tensor, residual: Tensor | None, first: Layer, second: Layer = NO_LAYER) -> Tensor:
    y, rows = new(x, *x.shape[:-1], second.outputs or first.outputs), x.numel() // first.inputs
    scratch = (Scratch(STRIP * second.inputs), *layer_scratch(first, second))
    tasks = -(-rows // STRIP)
    kernels.forward(tasks, first, second, x.contiguous(), dense(residual), y, rows, scratch)
    return y


class _Linear(torch.autograd.Function):
    """Keeps only its input: the norm or GELU is computed again in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, before: Before, *parameters: Any
    ) -> Tensor:
        ctx.save_for_backward(x, *parameters)
        ctx.before = before
        return _run(x, residual, packed_layer(before, *parameters))

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, shift, weight, bias = ctx.saved_tensors
        layer = packed_layer(ctx.before, gain, shift, weight, bias, backward=True)
        rows, padded = x.numel() // layer.inputs, whole_vectors(layer.inputs)
        tasks = share_count(-(-rows // STRIP), 16)
        dx, dnorm = new(x, *x.shape), x.new_zeros(tasks, 2, padded)
        dbias = x.new_zeros(tasks, whole_vectors(layer.outputs))
        dweight = new(x, tasks, layer.outputs, padded).zero_() if ctx.needs_input_grad[5] else None
        grads, scratch = (dx, dweight, dbias, dnorm), (Scratch(STRIP * padded),) * 2
        kernels.backward(tasks, layer, x.contiguous(), dy.contiguous(), rows, tasks, grads, scratch)
        found = (
            *(dx, dy, None),
            *sum_in_order(dnorm, layer.inputs),
            None if dweight is None else sum_in_order(dweight, layer.inputs),
            sum_in_order(dbias, layer.outputs),
        )
        return tuple(
            x if needed else None for x, needed in zip(found, ctx.needs_input_grad, strict=True)
        )


def layer_parameters(norm: Norm | None, linear: Linear, gelu: bool = False) -> tuple[Any, ...]:
    """The arguments of `packed_layer`."""
    if norm is None:
        return Before(gelu), None, None, *linear
    return Before(gelu, norm.eps, norm.centres), norm.weight, norm.bias, *linear


def why_not_layer(
    x: Tensor, norm: Norm | None, linear: Linear, padding: Padding, size: int | None = None
) -> str | None:
    """For a layer that takes `size` channels, or x's. A misfit is the definition's to report."""
    _, gain, shift, weight, bias = layer_parameters(norm, linear)
    if reason := why_not_float32(x, gain, shift, weight, bias):
        return reason
    inputs = (x.shape[-1] if size is None else size,)
    fits = (
        padding.size == padding.padded
        and weight.shape[1:] == inputs
        and (bias is None or bias.shape == weight.shape[:1])
        and all(each is None or each.shape == inputs for each in (gain, shift))
    )
    return None if fits else "the channels are padded, or the weights don't match them"


@CPU.kernel("norm_linear", why_not_layer)
def _norm_linear(x: Tensor, norm: Norm | None, linear: Linear, _: Padding) -> tuple[Any, ...]:
    return _Linear.apply(x, None, *layer_parameters(norm, linear)), None if norm is None else x


def _why_not_linear_add(
    hidden: Tensor, padding: Padding, _: bool, linear: Linear, x: Tensor | None
) -> str | None:
    if reason := why_not_float32(x) or why_not_layer(hidden, None, linear, padding):
        return reason
    fits = x is None or x.shape == (*hidden.shape[:-1], len(linear.weight))
    return None if fits else "the residual has another shape than the result"


@CPU.kernel("linear_add", _why_not_linear_add)
def _linear_add(hidden: Tensor, _: Padding, gelu: bool, linear: Linear, x: Tensor | None) -> Tensor:
    return _Linear.apply(hidden, x, *layer_parameters(None, linear, gelu))


def _why_not_mlp(x: Tensor, norm: Norm, fc1: Linear, fc2: Linear, padding: Padding) -> str | None:
    if torch.is_grad_enabled():
        return "a backward pass needs the hidden layer"
    if len(fc2.weight) != x.shape[-1]:
        return "the residual has another shape than the result"
    first = why_not_layer(x, norm, fc1, padding)
    return first or why_not_layer(x, None, fc2, padding, len(fc1.weight))


@CPU.kernel("mlp", _why_not_mlp)
def _mlp(x: Tensor, norm: Norm, fc1: Linear, fc2: Linear, _: Padding) -> Tensor:
    """The hidden layer never leaves the cache."""
    layers = layer_parameters(norm, fc1), layer_parameters(None, fc2, gelu=True)
    return _run(x, x, *(packed_layer(*layer) for layer in layers))
