"""A transformer layer's matrix products, with the steps around them that a kernel can absorb.

These take modules, and their definitions call them, so hooks and replaced layers keep working.
The residual stream `x` may carry zero channels after its real ones.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from .dispatch import operator
from .padding import Padding


@operator()
def layer_norm(x: Tensor, norm: nn.Module, dim: int) -> Tensor:
    """norm(x) on the first `dim` channels."""
    padding = Padding(dim, x.shape[-1])
    return padding.pad(norm(padding.crop(x)).to(x.dtype))


@operator()
def norm_linear(
    x: Tensor, norm: nn.Module | None, linear: nn.Module, dim: int, padding: Padding
) -> tuple[Tensor, Tensor]:
    """linear(norm(x)) on the first `dim` channels, with `padding` in the result.

    `x` itself comes second. Take the residual from there: a fast path then sums the two gradients
    of `x` in its own kernel.
    """
    real = Padding(dim, x.shape[-1]).crop(x)
    return padding.pad(linear(real if norm is None else norm(real))), x


@operator()
def linear_add(
    hidden: Tensor, padding: Padding, gelu: bool, linear: nn.Module, x: Tensor | None
) -> Tensor:
    """x + linear(hidden), where `hidden` has `padding` and may pass through a GELU first."""
    hidden = padding.crop(hidden)
    y = linear(F.gelu(hidden) if gelu else hidden)
    return y if x is None else x + Padding(y.shape[-1], x.shape[-1]).pad(y)


@operator()
def mlp(
    x: Tensor, norm: nn.Module, fc1: nn.Module, fc2: nn.Module, dim: int, padding: Padding
) -> Tensor:
    """x + fc2(gelu(fc1(norm(x)))), with `padding` in the hidden layer."""
    hidden, x = norm_linear(x, norm, fc1, dim, padding)
    return linear_add(hidden, padding, True, fc2, x)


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


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether a kernel may read this module's weights in place of calling it."""
    return type(module) is kind and not has_hooks(module)
