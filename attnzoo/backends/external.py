"""What the backends over other people's kernels share."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..fusion.padding import Padding
from .eager import needs_gradient

MAX_HEAD_DIM = 256
MAX_UNFUSED_LOGITS = 2**28


def power_of_two_heads(size: int, least: int) -> Padding:
    return Padding(size, max(least, 1 << (size - 1).bit_length()))


def why_not_inputs(q: Tensor) -> str | None:
    if q.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"it has no kernel for {q.dtype}"
    if q.shape[-1] > MAX_HEAD_DIM:
        return f"its heads have at most {MAX_HEAD_DIM} channels, not {q.shape[-1]}"
    if not 0 < q.numel() < 2**31:
        return f"it takes from 1 to 2³¹ - 1 elements, not {q.numel():,}"
    return None


def why_not_on_cpu(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> str | None:
    """The limits of FlexAttention on a CPU, where it runs unfused."""
    if q.is_cuda:
        return None
    if needs_gradient(q, k, v, bias):
        return "on a CPU it has no backward pass; call it under torch.no_grad()"
    logits = q.numel() // q.shape[-1] * k.shape[1] * k.shape[2]
    if logits > MAX_UNFUSED_LOGITS:
        return f"on a CPU it stores every logit, at most {MAX_UNFUSED_LOGITS:,}, not {logits:,}"
    return None


def many_shapes() -> AbstractContextManager[Any]:
    """FlexAttention compiles for each shape, and by default torch stops after eight."""
    if torch.compiler.is_compiling():
        return nullcontext()
    return torch._dynamo.config.patch(recompile_limit=4096, accumulated_recompile_limit=4096)
