"""Turns a backend's kernels for indexed or top-k attention into operators that torch compiles."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.box import Box
from ..ops.topk import topk_keys
from .custom_op import teach_flop_counters
from .eager import first_order, needs_gradient, why_not_eager


class Call(NamedTuple):
    """What both passes of a kernel are given. No tensor is empty, and strides may be any."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    listed: Any
    """The index of indexed attention, or None."""
    choice: list[int]
    """Of top-k attention: the window's rows and columns, and how many keys are kept."""
    scale: float

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.q.shape[:4], self.v.shape[4]


Forward = Callable[[Call, Tensor], Tensor]
Backward = Callable[[Call, Tensor, Tensor], tuple[Tensor | None, ...]]


def indexed_operator(backend: str, forward: Forward, backward: Backward) -> Callable[..., Tensor]:
    """A differentiable `listed_attention`. See `_differentiable` for the two functions."""
    attend = _differentiable(f"{backend}_indexed", forward, backward, lambda _: 0)
    return lambda q, k, v, index, bias, scale: attend(q, k, v, bias, index, [], scale)


def topk_operator(
    backend: str, forward: Forward, backward: Backward, words: Callable[[Call], int] = lambda _: 0
) -> Callable[..., Tensor]:
    """A differentiable `pruned_attention`. See `_differentiable` for the functions."""
    attend = _differentiable(f"{backend}_topk", forward, backward, words)

    def run(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        box: Box,
        keys: int,
        scale: float,
    ) -> Tensor:
        return attend(q, k, v, bias, None, [box.rows.window, box.columns.window, keys], scale)

    return run


def _differentiable(
    name: str, forward: Forward, backward: Backward, words: Callable[[Call], int]
) -> Callable[..., Tensor]:
    """A function of a `Call`'s fields, from two whose results may have any type and strides.

        forward(call, saved) -> out
        backward(call, saved, dout) -> dq, dk, dv, dbias

    `saved` is `words(call)` integers that one leaves for the other, or empty if none will follow.
    """
    fields = "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? listed, SymInt[] choice, float s"

    def result(call: Call, saved: Tensor) -> Tensor:
        if 0 in call.out_shape:
            return call.q.new_zeros(call.out_shape)
        return forward(call, saved).to(call.q.dtype).contiguous()

    def room(call: Call) -> Tensor:
        return call.q.new_empty(words(call), dtype=torch.int64)

    @torch.library.custom_op(
        f"attnzoo::{name}_attention", mutates_args=(), schema=f"({fields}) -> (Tensor, Tensor)"
    )
    def attend(*args: Any) -> tuple[Tensor, Tensor]:
        saved = room(Call(*args))
        return result(Call(*args), saved), saved

    @torch.library.custom_op(
        f"attnzoo::{name}_attention_backward",
        mutates_args=(),
        schema=f"(Tensor saved, Tensor dout, {fields}) -> Tensor[]",
    )
    def gradients(saved: Tensor, dout: Tensor, *args: Any) -> list[Tensor]:
        inputs = [x for x in args[:4] if x is not None]
        if not dout.numel():
            return [x.new_zeros(x.shape) for x in inputs]
        found = [grad for grad in backward(Call(*args), saved, dout) if grad is not None]
        return [grad.to(x.dtype).contiguous() for grad, x in zip(found, inputs, strict=True)]

    @first_order
    def differentiate(ctx: Any, dout: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        saved, *tensors = ctx.saved_tensors
        found = gradients(saved, dout, *tensors, *ctx.constants)
        return *found, *[None] * (len(Call._fields) - len(found))

    attend.register_fake(lambda *x: (x[0].new_empty(Call(*x).out_shape), room(Call(*x))))
    gradients.register_fake(
        lambda *all_: [x.new_empty(x.shape) for x in all_[2:6] if x is not None]
    )
    attend.register_autograd(differentiate, setup_context=_remember)

    def run(*args: Any) -> Tensor:
        # The first call of any custom operator imports the compiler, which takes most of a second.
        if not (needs_gradient(*args[:4]) or why_not_eager(*args[:5])):
            return result(Call(*args), args[0].new_empty(0, dtype=torch.int64))
        teach_flop_counters(name, _flops)
        return attend(*args)[0]

    return run


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:5])
    ctx.constants = inputs[5:]


def _flops(*args: Any, **_: Any) -> int:
    q, _k, v, _bias, listed, choice, _scale = args
    if listed is None:
        compared, kept = topk_keys(choice[:2], choice[2], *q.shape[1:3])
    else:
        compared = kept = listed.shape[4]
    return 2 * q.shape[:4].numel() * (q.shape[4] * compared + v.shape[4] * kept)
