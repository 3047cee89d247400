"""Turns a backend's pair of attention kernels into an operator that torch can compile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ..ops.box import Box, Span
from ..ops.precision import wide_dtype
from .eager import first_order, why_not_eager


def box_operator(
    name: str, forward: Callable[..., None], backward: Callable[..., Tensor | None]
) -> Callable[..., tuple[Tensor, Tensor]]:
    """A differentiable `box_attention`, from two functions that fill dense results.

        forward(q, k, v, bias, box, scale, out, lse)
        backward(q, k, v, bias, box, scale, out, lse, dout, dlse, grads) -> dbias

    Neither sees an empty tensor, and every head is dense. `lse` is (B, heads, H, W), in base e.
    `dlse`, laid out likewise, may be None. `grads` are dq, dk and dv: the slices of one
    (B, H, W, 3, heads, head_dim) tensor if they have one shape, and else each dense.
    """

    def directly(
        q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: list[int], scale: float
    ) -> tuple[Tensor, Tensor]:
        out, lse = empty_results(q, k, v)
        if lse.numel():
            forward(*map(dense_heads, (q, k, v)), bias, _box(box), scale, out, lse)
        return out, lse

    attend = torch.library.custom_op(f"attnzoo::{name}_attention", directly, mutates_args=())

    @torch.library.custom_op(f"attnzoo::{name}_attention_backward", mutates_args=())
    def gradients(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        box: list[int],
        scale: float,
        out: Tensor,
        lse: Tensor,
        dout: Tensor,
        dlse: Tensor | None,
    ) -> list[Tensor]:
        *packed, dbias = _gradients(q, k, v, bias)
        if not lse.numel():
            return [*packed, dbias.zero_()]
        inputs = (*map(dense_heads, (q, k, v)), bias, _box(box), scale)
        dlse = None if dlse is None else dlse.contiguous()
        results = out.contiguous(), lse.contiguous(), dout.contiguous(), dlse
        found = backward(*inputs, *results, _apart(packed))
        return [*packed, dbias if found is None else found.to(dbias.dtype).contiguous()]

    @first_order
    def differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
        q, k, v, bias, out, lse = ctx.saved_tensors
        dout = torch.zeros_like(out) if dout is None else dout
        *packed, dbias = gradients(q, k, v, bias, *ctx.constants, out, lse, dout, dlse)
        return *_apart(packed), None if bias is None else dbias, None, None

    attend.register_fake(empty_results)
    gradients.register_fake(_gradients)
    attend.register_autograd(differentiate, setup_context=_remember)

    def run(
        q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, scale: float, _: bool
    ) -> tuple[Tensor, Tensor]:
        numbers = [int(value) for span in box for value in span]
        # The first call of any custom operator imports the compiler, which takes most of a second.
        followed = torch.is_grad_enabled() or why_not_eager(q, k, v, bias)
        if followed:
            teach_flop_counters(name, _flops)
        out, lse = (attend if followed else directly)(q, k, v, bias, numbers, scale)
        return out, lse.permute(0, 2, 3, 1)

    return run


def dense_heads(x: Tensor) -> Tensor:
    """`x` itself if each head's channels are adjacent, or else a copy in which they are."""
    return x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()


def _box(numbers: list[int]) -> Box:
    """A flag that comes back as 0 or 1 still compares equal."""
    values: Any = numbers
    return Box(Span(*values[: len(values) // 2]), Span(*values[len(values) // 2 :]))


def empty_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, height, width, heads, _size = q.shape
    lse = q.new_empty(batch, heads, height, width, dtype=wide_dtype(q))
    return q.new_empty(*q.shape[:4], v.shape[4]), lse


def _gradients(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *_: Any) -> list[Tensor]:
    """Side by side where they can be, as a fused projection's backward pass wants them."""
    alike = q.shape == k.shape == v.shape
    shapes = [(*q.shape[:3], 3, *q.shape[3:])] if alike else [q.shape, k.shape, v.shape]
    dbias = q.new_empty(0) if bias is None else bias.new_empty(bias.shape)
    return [*(q.new_empty(shape) for shape in shapes), dbias]


def _apart(packed: list[Tensor]) -> tuple[Tensor, ...]:
    return packed[0].unbind(3) if len(packed) == 1 else tuple(packed)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.constants = inputs[4:]


def teach_flop_counters(name: str, formula: Callable[..., int]) -> None:
    """A `FlopCounterMode` copies its formulas when it is made, which may be before this import."""
    if torch.compiler.is_compiling():
        return
    for mode in _get_current_dispatch_mode_stack():
        if hasattr(mode, "counter") and hasattr(mode.counter, "flop_registry"):
            mode.counter.flop_registry[getattr(torch.ops.attnzoo, f"{name}_attention")] = formula


def _flops(q: Tensor, k: Any, v: Any, bias: Any, box: list[int], *_: Any, **__: Any) -> int:
    channels = q.numel() + q.shape[:4].numel() * v.shape[4]
    return 2 * channels * _box(box).keys_per_query(q.shape[1], q.shape[2])
