"""Turns a backend's pair of attention kernels into an operator that torch can compile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ..ops.box import Box
from ..ops.precision import wide_dtype
from .eager import first_order, why_not_eager


def box_operator(
    name: str, forward: Callable[..., None], backward: Callable[..., Tensor | None]
) -> Callable[..., tuple[Tensor, Tensor]]:
    """A differentiable `box_attention`, from two functions that fill dense results.

        forward(q, k, v, bias, box, scale, out, lse)
        backward(q, k, v, bias, box, scale, out, lse, dout, dlse, dqkv) -> dbias

    Neither sees an empty tensor, and every head is dense. `lse` is (B, heads, H, W), in base e.
    `dlse`, laid out likewise, may be None. `dqkv` is (B, H, W, 3, heads, head_dim).
    """

    def directly(
        q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: list[int], scale: float
    ) -> tuple[Tensor, Tensor]:
        out, lse = empty_results(q)
        if q.numel():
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
    ) -> tuple[Tensor, Tensor]:
        dqkv, dbias = _gradients(q, k, v, bias)
        if not q.numel():
            return dqkv, dbias.zero_()
        inputs = (*map(dense_heads, (q, k, v)), bias, _box(box), scale)
        dlse = None if dlse is None else dlse.contiguous()
        found = backward(*inputs, out.contiguous(), lse.contiguous(), dout.contiguous(), dlse, dqkv)
        return dqkv, dbias if found is None else found.to(dbias.dtype).contiguous()

    @first_order
    def differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
        q, k, v, bias, out, lse = ctx.saved_tensors
        dout = torch.zeros_like(out) if dout is None else dout
        dqkv, dbias = gradients(q, k, v, bias, *ctx.constants, out, lse, dout, dlse)
        return *dqkv.unbind(3), None if bias is None else dbias, None, None

    attend.register_fake(empty_results)
    gradients.register_fake(_gradients)
    attend.register_autograd(differentiate, setup_context=_remember)

    def run(
        q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, scale: float, _: bool
    ) -> tuple[Tensor, Tensor]:
        numbers = [box.window, int(box.sliding), box.shift, box.dilation]
        # The first call of any custom operator imports the compiler, which takes most of a second.
        followed = torch.is_grad_enabled() or why_not_eager(q, k, v, bias)
        if followed and not torch.compiler.is_compiling():
            _teach_flop_counters(name)
        out, lse = (attend if followed else directly)(q, k, v, bias, numbers, scale)
        return out, lse.permute(0, 2, 3, 1)

    return run


def dense_heads(x: Tensor) -> Tensor:
    """`x` itself if each head's channels are adjacent, or else a copy in which they are."""
    return x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()


def _box(numbers: list[int]) -> Box:
    return Box(numbers[0], bool(numbers[1]), numbers[2], numbers[3])


def empty_results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, height, width, heads, _size = q.shape
    return q.new_empty(q.shape), q.new_empty(batch, heads, height, width, dtype=wide_dtype(q))


def _gradients(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor]:
    dqkv = q.new_empty(*q.shape[:3], 3, *q.shape[3:])
    return dqkv, q.new_empty(0) if bias is None else bias.new_empty(bias.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.constants = inputs[4:]


def _teach_flop_counters(name: str) -> None:
    """A `FlopCounterMode` copies its formulas when it is made, which may be before this import."""
    for mode in _get_current_dispatch_mode_stack():
        if hasattr(mode, "counter") and hasattr(mode.counter, "flop_registry"):
            mode.counter.flop_registry[getattr(torch.ops.attnzoo, f"{name}_attention")] = _flops


def _flops(q: Tensor, k: Any, v: Any, bias: Any, box: list[int], *_: Any, **__: Any) -> int:
    return 4 * q.numel() * _box(box).keys_per_query(q.shape[1], q.shape[2])
