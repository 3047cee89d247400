"""What the backends over other people's kernels share."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..fusion.padding import Padding
from ..ops.box import Box
from .eager import needs_gradient

MAX_HEAD_DIM = 256
MAX_UNFUSED_LOGITS = 2**28


def power_of_two_heads(inputs: Sequence[Tensor], least: int) -> list[Tensor]:
    """All padded to one width, and detached where no gradient is recorded.

    On a CPU FlexAttention refuses `requires_grad` even then, and natten picks its kernel by it.
    """
    width = max(least, *(1 << (x.shape[-1] - 1).bit_length() for x in inputs))
    plain = (x if torch.is_grad_enabled() else x.detach() for x in inputs)
    return [Padding(x.shape[-1], width).pad(x) for x in plain]


def why_not_inputs(q: Tensor, v: Tensor) -> str | None:
    if q.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"it has no kernel for {q.dtype}"
    if (size := max(q.shape[-1], v.shape[-1])) > MAX_HEAD_DIM:
        return f"its heads have at most {MAX_HEAD_DIM} channels, not {size}"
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


def why_not_one_map(box: Box) -> str | None:
    if box.rows.cell > 1 or box.columns.cell > 1:
        return "its q and k must be on maps of one size"
    return "it has no zero keys off the map" if box.rows.zero_pad else None


def many_shapes() -> AbstractContextManager[Any]:
    """FlexAttention compiles for each shape, and by default torch stops after eight."""
    if torch.compiler.is_compiling():
        return nullcontext()
    return torch._dynamo.config.patch(recompile_limit=4096, accumulated_recompile_limit=4096)
