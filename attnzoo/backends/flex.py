"""FlexAttention: compiled for each shape on a GPU, and unfused and forward only on a CPU."""

from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from ..dispatch import register_backend
from ..ops.box import Box
from .external import (
    many_shapes,
    power_of_two_heads,
    why_not_inputs,
    why_not_on_cpu,
    why_not_one_map,
)
from .flex_layout import Layout

TILE = (8, 16)  # 128 tokens, which all of its default kernel shapes divide
LEAST_HEAD_DIM = 16


def why_unavailable(device: torch.device) -> str | None:
    return None if device.type in ("cpu", "cuda") else f"it doesn't run on {device.type}"


FLEX = register_backend("flex", why_unavailable)


@cache
def _fused() -> Any:
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


@lru_cache(maxsize=32)
def _block_mask(layout: Layout, device: torch.device) -> BlockMask:
    with torch.inference_mode(False):  # a later training step saves these tensors
        return layout.block_mask(device)


def _attend(inputs: list[Tensor], scale: float, **options: Any) -> Any:
    """On (B, heads, tokens, head_dim) inputs, whose heads it pads."""
    q, k, v = power_of_two_heads(inputs, LEAST_HEAD_DIM)
    run = _fused() if q.is_cuda and not torch.compiler.is_compiling() else flex_attention
    with many_shapes():
        out, aux = run(q, k, v, scale=scale, return_aux=AuxRequest(lse=True), **options)
    return out[..., : inputs[2].shape[-1]], aux.lse


def _why_not(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> str | None:
    return why_not_inputs(q, v) or why_not_on_cpu(q, k, v, bias)


def _why_not_box(q: Tensor, k: Tensor, v: Tensor, bias: Any, box: Box, *_: Any) -> str | None:
    return why_not_one_map(box) or _why_not(q, k, v, bias)


@FLEX.kernel("box_attention", _why_not_box)
def _box_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, scale: float, need_lse: bool
) -> tuple[Tensor, Tensor | None]:
    layout = Layout.of(box, q.shape[1], q.shape[2], TILE)
    build = Layout.block_mask if torch.compiler.is_compiling() else _block_mask
    out, lse = _attend(
        [layout.order(x) for x in (q, k, v)],
        scale,
        score_mod=layout.score_mod(None if bias is None else bias.float()),
        block_mask=build(layout, q.device),
    )
    return layout.restore(out), layout.restore(lse[..., None])[..., 0] if need_lse else None


@FLEX.kernel("dense_attention", lambda q, k, v, _: _why_not(q, k, v))
def _dense_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    out, _ = _attend([x.flatten(1, 2).transpose(1, 2) for x in (q, k, v)], scale)
    return out.transpose(1, 2).unflatten(1, q.shape[1:3])
