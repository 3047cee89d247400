"""Multiply-accumulates of convolutions and matrix products, counted by tracing."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .dispatch import use_counting


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode, after which each layer gets its own mode back."""
    modes = {child: child.training for child in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for child, training in modes.items():
            child.training = training


class _Visible(TorchFunctionMode):
    """Under any such mode, torch's own attention layers don't run as one opaque operator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


class _NoModules(nullcontext[None]):
    """In place of the counter's tracker, whose hooks would reach every thread's modules."""

    parents = ("Global",)


def macs(module: nn.Module, *inputs: Tensor) -> int:
    """The multiply-accumulates of one call. Our operators count as their algorithm does.

    Args:
        module: Any module.
        *inputs: What it is called with.
    """
    from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

    def cpu_sdpa(q: torch.Size, k: torch.Size, v: torch.Size, *args: Any, **kwargs: Any) -> int:
        return sdpa_flop_count(q, k, v)

    formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: cpu_sdpa}
    counter: Any = FlopCounterMode(display=False, custom_mapping=formulas)
    counter.mod_tracker = _NoModules()
    with (
        torch.no_grad(),
        evaluating(module),  # counting must not move running statistics
        use_counting() as attention_macs,
        _Visible(),
        counter,
    ):
        module(*inputs)
    return counter.get_total_flops() // 2 + sum(attention_macs)


def traced_block_macs(block: nn.Module, dim: int, height: int, width: int) -> int:
    """The MACs of a block on one map, found by running it."""
    like = next(block.parameters(), torch.empty(0))
    return macs(block, like.new_zeros(1, height, width, dim))
