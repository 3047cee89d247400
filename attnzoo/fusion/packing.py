"""Splits a fused projection into q, k and v without a copy in either direction."""

from typing import Any

import torch
from torch import Tensor

from ..dispatch import operator, transformed


@operator(maps="q k v")
def pack(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.stack([q, k, v], 3)


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor) -> tuple[Tensor, ...]:
        ctx.shape = qkv.shape
        return qkv.unbind(3)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        packed = grads[0]._base
        if packed is not None and packed.shape == ctx.shape and not torch.is_grad_enabled():
            parts = zip(grads, packed.unbind(3), strict=True)
            if all(grad.is_set_to(part) for grad, part in parts):
                return packed
        return pack(*grads)


def unpack_qkv(qkv: Tensor) -> tuple[Tensor, ...]:
    """`qkv.unbind(3)`, for kernels that write the three gradients side by side."""
    if qkv.requires_grad and not (torch.compiler.is_compiling() or transformed()):
        return _Unpack.apply(qkv)
    return qkv.unbind(3)
