"""GRL: cosine attention in windows on half of the channels, and through anchors on the rest."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from ...fusion.packing import unpack_qkv
from ...ops.box import Box
from .. import steps
from ..adapter import Adapter, Declined, HostAttention, has, holds, noise, other_parts, weights_of
from ..bridge import Bridge
from .hat import _by_offset, _index

Pair = tuple[int, int]


def _stripes(attention: Any, size: Pair) -> tuple[Pair, Pair]:
    """Their size and shift. A side with a number of groups is that share of the map's."""
    sides, shifts = [], []
    for side, groups, length in zip(
        attention.stripe_size, attention.stripe_groups, size, strict=True
    ):
        sides.append(side if groups is None else length // groups)
        shifts.append(sides[-1] // 2 if attention.stripe_shift and groups != 1 else 0)
    return (sides[0], sides[1]), (shifts[0], shifts[1])


def _table(transform: Any, coordinates: Tensor) -> Tensor:
    """(offsets, heads)"""
    return (
        16 * transform.cpb_mlp(coordinates.to(transform.logit_scale.dtype)).flatten(0, -2).sigmoid()
    )


def _cosines(q: Tensor, k: Tensor, v: Tensor, transform: Any, *box: Any, **bias: Any) -> Tensor:
    gain = transform.logit_scale.flatten().clamp(max=math.log(100)).exp()
    q, k = ops.normalize_heads(q, gain), ops.normalize_heads(k)
    return ops.window_attention(q, k, v, *box, scale=1, **bias)


def _mask(size: Pair, window: Pair, shift: Pair, query_stride: int, key_stride: int) -> Tensor:
    """Swin's mask, for queries and keys on maps that may be coarser than `size`."""

    def regions(stride: int) -> Tensor:
        rows, columns = (
            torch.arange(0, length, stride).view(-1, side // stride) >= length - step
            for length, side, step in zip(size, window, shift, strict=True)
        )
        return (2 * rows[:, None, :, None] + columns[:, None]).flatten(2).flatten(0, 1)

    return (regions(query_stride)[:, :, None] != regions(key_stride)[:, None]) * -100.0


class SizeBridge(Bridge):
    def forward(self, x: Tensor, x_size: Pair, table_index_mask: Any) -> Tensor:
        return self.on_tokens(x, *x_size)


class GRL(Adapter):
    looks_for = "GRL: res_scale, and `attn` with qkv, anchor, window_attn, stripe_attn and proj"

    @staticmethod
    def matches(layer: Any) -> bool:
        attention = getattr(layer, "attn", None)
        parts = has(attention, "qkv", "anchor", "window_attn", "stripe_attn")
        return parts and holds(attention, nn.Linear, "proj") and has(layer, "res_scale")

    def forward(self, x: Tensor, x_size: Pair, all_table_index_mask: Any) -> Tensor:
        layer, x = self.layer, steps.as_map(x, x_size)

        def add(x: Tensor, branch: Tensor, norm: Any) -> Tensor:
            return x.add(layer.drop_path(norm(branch)), alpha=layer.res_scale)

        tables = layer._get_table_index_mask(all_table_index_mask)
        y = add(x, self._attention(x, tables), layer.norm1)
        if layer.args.local_connection:
            squeeze, act, expand, gate = layer.conv.cab
            local = steps.convolve(act(steps.convolve(x, squeeze)), expand)
            y = torch.addcmul(y, local, steps.convolve(local, gate.attention))
        return add(y, steps.feed_forward(layer.mlp)(y, None), layer.norm2).flatten(1, 2)

    def _attention(self, x: Tensor, tables: Any) -> Tensor:
        attn, size = self.layer.attn, (x.shape[1], x.shape[2])
        anchors = attn.anchor(x.flatten(1, 2), size)
        stripes = _stripes(attn.stripe_attn, size)
        try:
            Box.fixed(*stripes).between(size, anchors.shape[1:3]).check()
        except ValueError as error:
            raise Declined(f"its stripes are unusual: {error}") from error
        if isinstance(attn.qkv.body, nn.Linear):
            packed = steps.project(x, steps.linear(attn.qkv.body))
        else:
            packed = steps.as_map(attn.qkv(x.flatten(1, 2), size), size)
        first, second = packed.chunk(2, 3)
        halves = self._in_windows(first, tables), self._in_stripes(second, anchors, stripes, tables)
        out = torch.cat([half.flatten(3) for half in halves], 3)
        return steps.project_add(out, steps.linear(attn.proj), None)

    def _in_windows(self, packed: Tensor, tables: Any) -> Tensor:
        attn = self.layer.attn.window_attn
        q, k, v = unpack_qkv(packed.unflatten(3, (3, attn.num_heads, -1)))
        flat = _table(attn.attn_transform, tables["table_w"])
        table = _by_offset(flat, tables["index_w"], *attn.window_size)
        return _cosines(q, k, v, attn.attn_transform, attn.window_size, attn.shift_size, table)

    def _in_stripes(self, packed: Tensor, anchors: Tensor, stripes: Any, tables: Any) -> Tensor:
        attn = self.layer.attn.stripe_attn
        q, k, v = unpack_qkv(packed.unflatten(3, (3, attn.num_heads, -1)))
        anchors = anchors.unflatten(3, (attn.num_heads, -1))
        for queries, keys, transform, index in (
            (anchors, k, attn.attn_transform1, tables["index_a2w"]),
            (q, anchors, attn.attn_transform2, tables["index_w2a"]),
        ):
            table = _table(transform, tables["table_s"]).T.contiguous()
            bias = table.index_select(1, index.flatten()).unflatten(1, index.shape)
            v = _cosines(queries, keys, v, transform, *stripes, window_bias=bias)
        return v

    def sample(self) -> tuple[Any, ...]:
        # No weight depends on these sizes, and the published ones would make the trial slow.
        windows, stripes = self.layer.attn.window_attn, self.layer.attn.stripe_attn
        stride = stripes.anchor_window_down_factor
        windows.window_size, windows.shift_size = (4, 4), 2 * bool(windows.shift_size)
        stripes.stripe_size, stripes.stripe_groups = (2 * stride, 4 * stride), (None, None)
        size = 4 * stride, 8 * stride
        tables = {"table_w": noise(1, 7, 7, 2), "index_w": _index(4, 4)}
        tables["mask_w"] = _mask(size, (4, 4), (2, 2), 1, 1)
        tables["table_sh"] = tables["table_sv"] = noise(1, 4, 4, 2)
        for way, strides in (("a2w", (stride, 1)), ("w2a", (1, stride))):
            mask = _mask(size, *_stripes(stripes, size), *strides)
            index = torch.randint(16, mask.shape[1:])
            for name in (f"sh_{way}", f"sv_{way}"):
                tables |= {f"mask_{name}": mask, f"index_{name}": index}
        return noise(1, size[0] * size[1], self.layer.attn.proj.out_features), size, tables

    def read(self) -> HostAttention:
        attn = self.layer.attn
        weights, known = weights_of(proj=attn.proj), ["proj"]
        if isinstance(attn.qkv.body, nn.Linear):
            known.append("qkv")
            for name, x in weights_of(qkv=attn.qkv.body).items():  # each half has its q, k and v
                weights[name] = x.unflatten(0, (2, 3, -1)).transpose(0, 1).flatten(0, 2)
        return HostAttention(
            attn.proj.out_features,
            2 * attn.stripe_attn.num_heads,
            "attnzoo.anchored",
            weights,
            inexact="windows beside the stripes",
            lost=other_parts(attn, *known),
        )

    def install(self, block: nn.Module, exact: bool) -> None:
        self.layer.attn = SizeBridge(block, self.layer.attn)
