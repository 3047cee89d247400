"""A plain layer as the tensors that a kernel reads. Each of these also computes its layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.norm import BiasFreeNorm, bias_free_norm


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Norm(NamedTuple):
    """Over the last axis. It is LayerNorm if it `centres`, and otherwise keeps the mean."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    centres: bool = True

    def __call__(self, x: Tensor) -> Tensor:
        if self.centres:
            return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
        return bias_free_norm(x, self.weight, self.eps)


class Conv(NamedTuple):
    """A 3×3 convolution of (B, C, H, W) that keeps the size, with zeros beyond the edges."""

    weight: Tensor
    bias: Tensor | None
    groups: int = 1

    def __call__(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight, self.bias, padding=1, groups=self.groups)


def _layer_norm(norm: nn.LayerNorm) -> Norm | None:
    usual = norm.weight is not None and norm.weight.ndim == 1
    return Norm(norm.weight, norm.bias, float(norm.eps)) if usual else None


def _conv(conv: nn.Conv2d) -> Conv | None:
    usual = conv.kernel_size == (3, 3) and conv.padding == conv.dilation == conv.stride == (1, 1)
    usual = usual and conv.padding_mode == "zeros"
    return Conv(conv.weight, conv.bias, conv.groups) if usual else None


READERS: dict[type[nn.Module], Callable[[Any], Linear | Norm | Conv | None]] = {
    nn.Linear: lambda linear: Linear(linear.weight, linear.bias),
    nn.LayerNorm: _layer_norm,
    BiasFreeNorm: lambda norm: Norm(norm.weight, None, norm.eps, False),
    nn.Conv2d: _conv,
}
"""By exact class, since a subclass may compute something else. Add other people's layers here."""


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` does more than its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or nn.modules.module._global_forward_hooks
        or nn.modules.module._global_forward_pre_hooks
        or "forward" in module.__dict__
    )


def read(module: Any, kind: type) -> Any:
    """The module as a `kind`, or None if it has to be called: it is hooked, wrapped or unusual."""
    reader = READERS.get(type(module))
    weights = None if reader is None or has_hooks(module) else reader(module)
    return weights if isinstance(weights, kind) else None
