"""The steps that DAT, RGT and CRAFT share: wide windows on half of the heads, tall on the rest."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from ...dispatch import operator
from ...fusion import Conv, Linear, Norm, operators
from ...fusion.packing import unpack_qkv
from ...fusion.padding import aligned
from .. import steps
from ..adapter import HostAttention, weights_of
from ..carry import square_table


def window_of(half: Any) -> tuple[int, int]:
    return half.H_sp, half.W_sp


def attend(
    x: Tensor,
    before: Norm | None,
    attention: Any,
    offsets: Sequence[Tensor],
    shift: Sequence[int],
    cyclic: bool = False,
) -> tuple[Tensor, Tensor]:
    """The heads' results side by side, and the values, which each host also convolves.

    Args:
        x, before: The map, and the norm that comes before the projection.
        attention: The module with `qkv`, and the two halves of the heads as `attns`.
        offsets: For each half, what its network makes the bias from.
        shift: That of the first half. The second's is its transpose.
        cyclic: Whether shifted windows wrap round the map, where they are otherwise cut off.
    """
    halves, (height, width, dim) = attention.attns, x.shape[1:]
    heads = aligned(dim // (2 * halves[0].num_heads), x)
    packed = operators.norm_linear(x, before, steps.linear(attention.qkv), heads)[0]
    # The zeros come after the projection, and take part as keys.
    down, across = (-side % max(window_of(halves[0])) for side in (height, width))
    packed = F.pad(packed, (0, 0, 0, across, 0, down)) if down or across else packed
    q, k, v = unpack_qkv(packed.unflatten(3, (3, -1, heads.padded)))
    parts = (each.chunk(2, 3) for each in (q, k, v))
    results = [
        _within(half, places, (step[0], step[1]), cyclic, qkv)
        for half, places, step, *qkv in zip(
            halves, offsets, (shift, shift[::-1]), *parts, strict=True
        )
    ]
    if down or across:
        v, *results = (each[:, :height, :width] for each in (v, *results))
    return heads.crop(torch.cat(results, 3).flatten(3)), heads.crop(v.flatten(3))


def _within(
    half: Any, offsets: Tensor, shift: tuple[int, int], cyclic: bool, qkv: list[Tensor]
) -> Tensor:
    if cyclic and any(shift):
        rolled = [x.roll((-shift[0], -shift[1]), (1, 2)) for x in qkv]
        return _within(half, offsets, (0, 0), False, rolled).roll(shift, (1, 2))
    (q, k, v), window = qkv, window_of(half)
    table = steps.swin_table(half.pos(offsets.to(half.pos.pos_proj.weight.dtype)), window)
    return ops.window_attention(q, k, v, window, shift, table, scale=half.scale)


def project_with_values(out: Tensor, values: Tensor, attention: Any, onto: Tensor | None) -> Tensor:
    """onto + proj(out + get_v(values))"""
    mixed = steps.convolve(values, attention.get_v, out)
    return steps.project_add(mixed, steps.linear(attention.proj), onto)


def read(
    attention: Any, offsets: Sequence[Tensor], shifted: bool, lost: list[str]
) -> HostAttention:
    halves = attention.attns
    tables = [
        square_table(half.pos(places), window_of(half))
        for half, places in zip(halves, offsets, strict=True)
    ]
    return HostAttention(
        attention.qkv.in_features,
        2 * halves[0].num_heads,
        "attnzoo.rectangle",
        weights_of(qkv=attention.qkv, proj=attention.proj) | {"bias": torch.cat(tables)},
        {"window_size": window_of(halves[0]), "shifted": shifted},
        scale=halves[0].scale,
        inexact="a convolution beside the windows",
        lost=lost,
        loosely="window",
    )


@operator(maps="x")
def spatial_gate_mlp(
    x: Tensor, norm: Norm | None, fc1: tuple[Linear, Linear], inner: Norm, conv: Conv, fc2: Linear
) -> Tensor:
    """fc2(a · conv(inner(b))) for a, b = gelu(fc1(x)), or given a `norm`, x + that of norm(x)."""
    hidden = aligned(fc2.weight.shape[1], x)
    (a, residual), (b, _) = (operators.norm_linear(x, norm, half, hidden) for half in fc1)
    gate = operators.depthwise_conv(operators.layer_norm(F.gelu(b), inner), conv, hidden, False)
    return operators.linear_add(F.gelu(a) * gate, hidden, False, fc2, residual)


def gated_feed_forward(module: Any, x: Tensor, before: Norm | None) -> Tensor:
    """That of DAT and RGT, as a branch."""
    if not steps.is_gelu(module.act):
        return steps.called(lambda y: module(y.flatten(1, 2), *y.shape[1:3]).view_as(y))(x, before)
    weight, bias = steps.linear(module.fc1)
    first, second = map(Linear, weight.chunk(2), (None, None) if bias is None else bias.chunk(2))
    gate = steps.norm(module.sg.norm), steps.depthwise(module.sg.conv)
    return spatial_gate_mlp(x, before, (first, second), *gate, steps.linear(module.fc2))
