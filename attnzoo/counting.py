"""Multiply-accumulates of convolutions and matrix products, counted by tracing."""

from typing import Any

import torch
from torch import Tensor, nn

from .ops.dispatch import use_counting


def macs(module: nn.Module, *inputs: Tensor) -> int:
    """The MACs of one call of any module. Our operators count as their algorithm does."""
    from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

    def cpu_sdpa(q: torch.Size, k: torch.Size, v: torch.Size, *args: Any, **kwargs: Any) -> int:
        return sdpa_flop_count(q, k, v)

    formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: cpu_sdpa}
    modes = {child: child.training for child in module.modules()}
    module.eval()  # counting must not move running statistics
    # torch's own attention layers would run as one opaque operator.
    opaque = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            torch.no_grad(),
            use_counting() as attention_macs,
            FlopCounterMode(display=False, custom_mapping=formulas) as counter,
        ):
            module(*inputs)
    finally:
        torch.backends.mha.set_fastpath_enabled(opaque)
        for child, training in modes.items():
            child.training = training
    return counter.get_total_flops() // 2 + sum(attention_macs)


def traced_block_macs(block: nn.Module, dim: int, height: int, width: int) -> int:
    """The MACs of a block on one map, found by running it."""
    like = next(block.parameters(), torch.empty(0))
    return macs(block, like.new_zeros(1, height, width, dim))
