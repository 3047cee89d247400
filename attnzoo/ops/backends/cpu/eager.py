"""What the kernels ask of a call, box attention apart. Where they decline, definitions run."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def why_not_eager(*tensors: Tensor | None) -> str | None:
    """Kernels read memory directly, where nothing that follows torch's operators can see them."""
    if (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    ):
        return "the call is being traced or transformed"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    for x in tensors:
        if x is None:
            continue
        if type(x) not in (Tensor, nn.Parameter) or x.is_nested or x.layout != torch.strided:
            return "it takes only plain tensors"
        if not (x.is_cpu and x.dtype == torch.float32 and x.numel()):
            return "it takes only float32 tensors on a CPU that are not empty"
    return None


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuses `create_graph`, where torch's `once_differentiable` may silently drop terms."""

    @wraps(backward)
    def checked(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "the cpu backend has no second derivatives: to use create_graph=True, "
                'run the forward pass under attnzoo.use_backend("portable")'
            )
        return backward(*args)

    return checked


def dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()
