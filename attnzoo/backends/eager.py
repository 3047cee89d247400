"""For fast paths that torch can't look into: when they must stand aside, and what they lack."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn


def why_not_eager(*tensors: Tensor | None) -> str | None:
    """Kernels read memory directly, so whatever follows torch's operators gets the definition."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if traced or torch._C._len_torch_dispatch_stack():
        return "the call is being traced"
    present = [x for x in tensors if x is not None]
    for x in present:
        if type(x) not in (Tensor, nn.Parameter) or x.is_nested or x.layout != torch.strided:
            return "it takes only plain tensors"
        if x.device != present[0].device or not x.numel():
            return "it takes only tensors on one device that are not empty"
    return None


def needs_gradient(*inputs: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuses `create_graph`, where torch's `once_differentiable` may silently drop terms."""

    @wraps(backward)
    def checked(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "attnzoo's kernels have no second derivatives: to use create_graph=True, "
                'run the forward pass under attnzoo.use_backend("portable")'
            )
        return backward(*args)

    return checked


def dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()
