"""Turns a backend's two passes over the map into a differentiable channel attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops.channel import EPSILON, channel_weights
from .eager import first_order


def channel_operator(
    products: Callable[[Tensor, Tensor], Tensor], mix: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """`channel_attention`, from two functions of (B, H, W, heads, head_dim) maps.

        products(a, b) -> aᵀb, and in two more rows, the squared lengths of a's and b's channels
        mix(x, matrix, own=None, gain=None) -> x·matrixᵀ + own·gain

    Products, matrices and gains are one for each image and head.
    """

    class Products(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, q: Tensor, k: Tensor) -> Tensor:
            ctx.save_for_backward(q, k)
            return products(q, k)

        @staticmethod
        @first_order
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
            q, k = ctx.saved_tensors
            matrix, q_gain, k_gain = grad[:, :, :-2], 2 * grad[:, :, -2], 2 * grad[:, :, -1]
            return mix(k, matrix, q, q_gain), mix(q, matrix.mT, k, k_gain)

    class Mix(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, v: Tensor, weights: Tensor) -> Tensor:
            ctx.save_for_backward(v, weights)
            return mix(v, weights)

        @staticmethod
        @first_order
        def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
            v, weights = ctx.saved_tensors
            return mix(dy, weights.mT), products(dy, v)[:, :, :-2]

    def run(q: Tensor, k: Tensor, v: Tensor, temperature: Tensor, bias: Tensor | None) -> Tensor:
        sums = Products.apply(q, k)
        q_norms, k_norms = sums[:, :, -2:].clamp(min=EPSILON**2).sqrt().unbind(2)
        cosines = sums[:, :, :-2] / q_norms[..., None] / k_norms[:, :, None]
        return Mix.apply(v, channel_weights(cosines, temperature, bias))

    return run
