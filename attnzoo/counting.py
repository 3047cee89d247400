"""Multiply-accumulates of convolutions and matrix products, counted by tracing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .ops.dispatch import use_counting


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


def macs(module: nn.Module, *inputs: Tensor) -> int:
    """The MACs of one call of any module. Our operators count as their algorithm does."""
    from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

    def cpu_sdpa(q: torch.Size, k: torch.Size, v: torch.Size, *args: Any, **kwargs: Any) -> int:
        return sdpa_flop_count(q, k, v)

    formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: cpu_sdpa}
    # torch's own attention layers would run as one opaque operator.
    opaque = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            torch.no_grad(),
            evaluating(module),  # counting must not move running statistics
            use_counting() as attention_macs,
            FlopCounterMode(display=False, custom_mapping=formulas) as counter,
        ):
            module(*inputs)
    finally:
        torch.backends.mha.set_fastpath_enabled(opaque)
    return counter.get_total_flops() // 2 + sum(attention_macs)


def traced_block_macs(block: nn.Module, dim: int, height: int, width: int) -> int:
    """The MACs of a block on one map, found by running it."""
    like = next(block.parameters(), torch.empty(0))
    return macs(block, like.new_zeros(1, height, width, dim))
