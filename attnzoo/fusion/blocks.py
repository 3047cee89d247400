"""The fusions for our blocks. Each gives its block's formula, or None to let that run."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .. import blocks
from ..blocks.adaptive import Offsets
from ..blocks.downsampled import Polyphase, Slots
from ..blocks.order import padded
from ..dispatch.fusable import FUSIONS
from ..ops.box import Box
from . import operators
from .layers import read_depthwise
from .padding import Padding, aligned
from .weights import Linear, Norm, has_hooks, read

_PADS_HEADS = (
    blocks.GlobalAttention,
    blocks.WindowAttention,
    blocks.SlidingAttention,
    blocks.AdaptiveAttention,
    blocks.DownsampledAttention,
    blocks.TEAttention,
    blocks.OverlappingAttention,
    blocks.RectangleAttention,
    blocks.PermutedAttention,
    blocks.AnchoredAttention,
    blocks.GridAttention,
    blocks.CategoryAttention,
    blocks.TopKAttention,
)
_WINDOWS, _RUNS = blocks.WindowAttention.attend, blocks.CategoryAttention.attend
_GRIDS = blocks.GridAttention.attend


def _projections(block: Any) -> tuple[Linear, Linear] | None:
    qkv, proj = read(block.qkv, Linear), read(block.proj, Linear)
    return None if qkv is None or proj is None or qkv.weight.shape[1] != block.dim else (qkv, proj)


def _heads(block: Any, x: Tensor, width: int | None = None) -> Padding:
    # A subclass's `attend` may be wrong for padded heads, so `pads_heads` is not inherited.
    pads = type(block).__dict__.get("pads_heads", type(block) in _PADS_HEADS)
    width = width or block.head_dim
    return aligned(width, x) if pads else Padding(width, width)


def _with_proj_drop(fusion: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    """Dropout comes between the projection and the residual, so those two can't then be fused."""

    def fused(block: Any, x: Tensor, *, norm: Norm | None = None) -> Tensor | None:
        if norm is not None and block.training and block.qkv_options["proj_drop"]:
            return None
        y = fusion(block, x, norm)
        return None if y is None else block.apply_proj_drop(y)

    return fused


def _qk_norm(block: Any, heads: Padding, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    if not block.qkv_options["qk_norm"]:
        return q, k
    q, k = block.apply_qk_norm(heads.crop(q), heads.crop(k))
    return heads.pad(q), heads.pad(k)


def _qkv_attention(block: Any, x: Tensor, norm: Norm | None) -> Tensor | None:
    if (projections := _projections(block)) is None:
        return None
    if block._qk_dim:
        return _narrow_keys(block, x, norm, *projections)
    heads = _heads(block, x)
    layer = (x, norm, *projections, block.num_heads, heads)
    attend = None if block.qkv_options["qk_norm"] else getattr(block.attend, "__func__", None)
    if attend is _WINDOWS and block.scale is not None:
        box = Box.fixed(block.window_size, block.shift)
        box.check()
        return operators.window_layer(*layer, block.bias, box, float(block.scale))
    if attend is _RUNS:  # its temperature goes into the weights, and not into every query
        qkv = _scale_queries(projections[0], block.temperature())
        return operators.window_layer(x, norm, qkv, *layer[3:], None, Box.fixed(block.run), 1.0)
    if attend is _GRIDS and block.scale is not None:
        box = Box.fixed(block.window_size, dilation=block.dilation or 1)
        return operators.window_layer(*layer, block.grid_bias, box, float(block.scale))
    return operators.attention_layer(
        *layer, lambda q, k, v: block.attend(*_qk_norm(block, heads, q, k), v)
    )


def _scale_queries(qkv: Linear, scale: Tensor) -> Linear:
    dim = qkv.weight.shape[1]
    gain = F.pad(scale.expand(dim), (0, 2 * dim), value=1.0)
    return Linear(qkv.weight * gain[:, None], None if qkv.bias is None else qkv.bias * gain)


def _narrow_keys(block: Any, x: Tensor, norm: Norm | None, qkv: Linear, proj: Linear) -> Tensor:
    """q, k and v each by itself: they are padded differently, and no gradient is then copied."""
    keys, values, parts = _heads(block, x, block._qk_dim), _heads(block, x), []
    rows = block._qkv_widths()
    biases = [None] * 3 if qkv.bias is None else qkv.bias.split(rows)
    for weight, bias, heads in zip(
        qkv.weight.split(rows), biases, (keys, keys, values), strict=True
    ):
        part, residual = operators.norm_linear(x, norm, Linear(weight, bias), heads)
        parts.append(part.unflatten(3, (block.num_heads, heads.padded)))
        x = x if residual is None else residual
    out = block.attend(*_qk_norm(block, keys, *parts[:2]), parts[2])
    return operators.linear_add(out.flatten(3), values, False, proj, residual)


def _grid(block: Any, x: Tensor, *, norm: Norm | None = None) -> Tensor | None:
    order = block.order(x)
    y = _with_proj_drop(_qkv_attention)(block, order.apply(x), norm=norm)
    return None if y is None else order.undo(y)


def _category(block: Any, x: Tensor, *, norm: Norm | None = None) -> Tensor | None:
    dictionary = block.dictionary
    if (query := read(dictionary.query, Linear)) is None:
        return None
    narrow, entries = aligned(block.reduced_dim, x), aligned(block.num_tokens, x)
    queries, residual = operators.norm_linear(x, norm, query, narrow)
    logits = dictionary.logits(narrow.crop(queries))
    order = block.order(logits)
    ranked = order.apply(x if residual is None else residual)
    if (among := _with_proj_drop(_qkv_attention)(block, ranked, norm=norm)) is None:
        return None
    weights = entries.pad(logits.softmax(-1).to(queries.dtype))
    values = Linear(dictionary.value(dictionary.tokens).T.contiguous(), None)
    return operators.linear_add(weights, entries, False, values, order.undo(among))


def _permuted(block: Any, x: Tensor, norm: Norm | None) -> Tensor | None:
    to_q, to_kv, proj = (read(each, Linear) for each in (block.q, block.kv, block.proj))
    if to_q is None or to_kv is None or proj is None:
        return None
    order, heads, quarters = padded(x, 2), _heads(block, x), aligned(len(to_kv.weight) // 2, x)
    x = order.apply(x)
    q, residual = operators.norm_linear(x, norm, to_q, heads)
    kv, residual = operators.norm_linear(x if residual is None else residual, norm, to_kv, quarters)
    k, v = map(heads.pad, block.join(quarters.crop(kv)))
    q = q.unflatten(3, (block.num_heads, heads.padded))
    out = block.attend(*_qk_norm(block, heads, q, k), v).flatten(3)
    return order.undo(operators.linear_add(out, heads, False, proj, residual))


def _anchored(block: Any, x: Tensor, norm: Norm | None) -> Tensor | None:
    projections, anchor = _projections(block), read(block.anchor, Linear)
    if projections is None or anchor is None:
        return None
    order, heads = padded(x, block.anchor_stride), _heads(block, x)
    x = order.apply(x)
    pooled = block.pool(x if norm is None else operators.layer_norm(x, norm))
    anchors = operators.norm_linear(pooled, None, anchor, heads)[0]
    anchors = anchors.unflatten(3, (block.num_heads, heads.padded))

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return block.attend(*_qk_norm(block, heads, q, k), v, anchors)

    y = operators.attention_layer(x, norm, *projections, block.num_heads, heads, attend)
    return order.undo(y)


def _channel_attention(block: Any, x: Tensor, norm: Norm | None) -> Tensor | None:
    projections, conv = _projections(block), read_depthwise(block.depthwise)
    if projections is None or conv is None:
        return None
    (qkv, proj), qk_norm = projections, partial(_qk_norm, block)
    return operators.channel_layer(x, norm, qkv, conv, proj, block.temperature, qk_norm)


def _control(block: Any, x: Tensor, *, norm: Norm | None = None) -> Tensor | None:
    value, proj = read(block.value, Linear), read(block.proj, Linear)
    if value is None or proj is None:
        return None
    padding = aligned(block.dim, x)
    if type(block).forward is blocks.NoAttention.forward:
        values, residual = operators.norm_linear(x, norm, value, padding)
    elif type(block).forward is blocks.ConvMixer.forward and (
        conv := read_depthwise(block.depthwise)
    ):
        values, residual = operators.linear_depthwise(x, norm, value, conv, padding)
    else:
        return None
    return operators.linear_add(values, padding, False, proj, residual)


def _group_layer(layer: Any, x: Tensor, *, norm: Norm | None = None) -> Tensor | None:
    qkv, proj = read(layer.qkv, Linear), read(layer.proj, Linear)
    fits = x.shape[3:] == (len(layer.group), layer.dim) and (proj is None) == (layer.proj is None)
    if qkv is None or not fits:
        return None
    size = layer.dim // layer.num_heads
    heads = Padding(size, size) if layer.windows.literal else aligned(size, x)
    packed = operators.norm_linear(x.flatten(2, 3), norm, qkv, heads)[0].unflatten(2, x.shape[2:4])
    q, k, v = packed.unflatten(4, (3, layer.num_heads, heads.padded)).unbind(4)
    out = layer.windows(q, k, v, layer.qkv).flatten(4)
    if proj is None:
        return heads.crop(out)
    return operators.linear_add(out.flatten(2, 3), heads, False, proj, None).view(x.shape)


def _norm_and_group_layer(block: Any, lifted: Tensor) -> Tensor | None:
    norm, layer = read(block.norm, Norm), block.across
    plain = norm is not None and type(layer) is blocks.GroupLayer and not has_hooks(layer)
    return _group_layer(layer, lifted, norm=norm) if plain else None


def _offsets(offsets: Any, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    heads = Padding(len(offsets.key) // k.shape[3], k.shape[4])
    return operators.resample_pair(k, v, (offsets.key, offsets.value), offsets.radius, heads)


def _pooling(pooling: Any, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor] | None:
    heads = Padding(pooling.dim // k.shape[3], k.shape[4])
    if heads.size == heads.padded:
        return None
    keys, values = pooling.forward(heads.crop(k), heads.crop(v))
    return heads.pad(keys), heads.pad(values)


FUSIONS[blocks.QKVAttention.forward] = _with_proj_drop(_qkv_attention)
FUSIONS[blocks.PermutedAttention.forward] = _with_proj_drop(_permuted)
FUSIONS[blocks.AnchoredAttention.forward] = _with_proj_drop(_anchored)
FUSIONS[blocks.GridAttention.forward] = _grid
FUSIONS[blocks.CategoryAttention.forward] = _category
FUSIONS[blocks.ChannelAttention.forward] = _with_proj_drop(_channel_attention)
FUSIONS[blocks.NoAttention.forward] = FUSIONS[blocks.ConvMixer.forward] = _control
FUSIONS[blocks.GroupLayer.forward] = _group_layer
FUSIONS[blocks.GroupAttention.across_orientations] = _norm_and_group_layer
FUSIONS[Offsets.forward] = _offsets
FUSIONS[Polyphase.forward] = FUSIONS[Slots.forward] = _pooling
