"""SwinIR and the models that kept its layer: DRCT, Swin2SR and SRFormer."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import ops
from ...fusion import Linear, Norm
from .. import steps
from ..adapter import Adapter, HostAttention, has, holds, noise, other_parts, weights_of
from ..bridge import MapSize, WindowBridge
from ..carry import square_table

TABLE = "relative_position_bias_table"


def has_window_attention(layer: Any) -> bool:
    attention = getattr(layer, "attn", None)
    return holds(attention, nn.Linear, "qkv", "proj") and has(attention, TABLE, "num_heads")


def has_square_windows(layer: Any) -> bool:
    return all(
        isinstance(getattr(layer, name, None), int) for name in ("window_size", "shift_size")
    )


def read_window_attention(attention: Any, window: tuple[int, int], shift: int) -> HostAttention:
    weights = weights_of(qkv=attention.qkv, proj=attention.proj)
    return HostAttention(
        attention.qkv.in_features,
        attention.num_heads,
        "window",
        weights | {"bias": square_table(getattr(attention, TABLE), window)},
        {"window_size": max(window), "shift": shift},
        scale=getattr(attention, "scale", None),
        lost=other_parts(attention, "qkv", "proj", TABLE),
    )


def _size_for_mask(size: tuple[int, int], *_: Any, **__: Any) -> MapSize:
    return MapSize(size[0], size[1])


def _makes_masks(layer: Any) -> bool:
    return has_square_windows(layer) and has(layer, "attn", "calculate_mask", "input_resolution")


class SwinIR(Adapter):
    looks_for = (
        f"SwinIR, DRCT: window_size, shift_size, calculate_mask, and `attn` with qkv, proj, {TABLE}"
    )

    @staticmethod
    def matches(layer: Any) -> bool:
        return _makes_masks(layer) and has_window_attention(layer)

    @property
    def window(self) -> tuple[int, int]:
        return self.layer.window_size, self.layer.window_size

    @property
    def shift(self) -> tuple[int, int]:
        return self.layer.shift_size, self.layer.shift_size

    def read(self) -> HostAttention:
        return read_window_attention(self.layer.attn, self.window, self.layer.shift_size)

    def forward(self, x: Tensor, x_size: tuple[int, int]) -> Tensor:
        layer, x = self.layer, steps.as_map(x, x_size)
        x = steps.residual(x, steps.norm(layer.norm1), self.attention, layer.drop_path)
        x = steps.residual(x, steps.norm(layer.norm2), self.feed_forward, layer.drop_path)
        return x.flatten(1, 2)

    def attention(self, x: Tensor, norm: Norm | None) -> Tensor:
        attn = self.layer.attn
        projections = steps.linear(attn.qkv), steps.linear(attn.proj)
        table = steps.swin_table(getattr(attn, TABLE), self.window)
        return steps.windows(x, norm, *projections, table, self.window, self.shift, attn.scale)

    def feed_forward(self, x: Tensor, norm: Norm | None) -> Tensor:
        return steps.feed_forward(self.layer.mlp)(x, norm)

    def sample(self) -> tuple[Any, ...]:
        size = self.window[0], 2 * self.window[1]
        return noise(1, size[0] * size[1], self.layer.attn.proj.out_features), size

    def from_block(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        renamed, qkv = dict(weights), self.layer.attn.qkv
        if qkv.bias is None and renamed["qkv.bias"].any():  # the block had one, and it was trained
            qkv.bias = nn.Parameter(qkv.weight.new_zeros(qkv.out_features))
        elif qkv.bias is None:
            del renamed["qkv.bias"]
        rows, columns = (max(self.window) - side for side in self.window)
        table = F.pad(renamed.pop("bias"), (-columns, -columns, -rows, -rows))
        return renamed | {TABLE: table.flatten(1).T}

    def install(self, block: nn.Module, exact: bool) -> None:
        layer = self.layer
        layer.attn = WindowBridge(block, layer.attn)
        layer.window_size, layer.shift_size, layer.attn_mask = 1, 0, None
        # No map has this size, so the layer asks for a mask on every call.
        layer.input_resolution, layer.calculate_mask = (0, 0), _size_for_mask

    def _inexact(self, what: str, weights: dict[str, Tensor], *known: str) -> HostAttention:
        attention = self.layer.attn
        return HostAttention(
            attention.proj.out_features,
            attention.num_heads,
            "window",
            weights | weights_of(proj=attention.proj),
            {"window_size": self.layer.window_size, "shift": self.layer.shift_size},
            inexact=what,
            lost=other_parts(attention, "proj", *known),
        )


class Swin2SR(SwinIR):
    looks_for = "Swin2SR: that layer, with logit_scale and cpb_mlp in place of the table"

    @staticmethod
    def matches(layer: Any) -> bool:
        parts = ("logit_scale", "cpb_mlp", "relative_coords_table", "q_bias", "v_bias")
        return _makes_masks(layer) and has(layer.attn, "qkv", "proj", "num_heads", *parts)

    def forward(self, x: Tensor, x_size: tuple[int, int]) -> Tensor:
        layer, x = self.layer, steps.as_map(x, x_size)
        for norm, branch in ((layer.norm1, self.attention), (layer.norm2, self.feed_forward)):
            x = x + layer.drop_path(norm(branch(x, None)))
        return x.flatten(1, 2)

    def attention(self, x: Tensor, norm: Norm | None) -> Tensor:
        attn = self.layer.attn
        gain = attn.logit_scale.flatten().clamp(max=math.log(100)).exp()

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, k = ops.normalize_heads(q, gain), ops.normalize_heads(k)
            return ops.window_attention(q, k, v, self.window, self.shift, self._table(), scale=1)

        qkv = Linear(steps.linear(attn.qkv).weight, self._qkv_bias())
        return steps.attention(x, norm, qkv, steps.linear(attn.proj), attn.num_heads, attend)

    def _table(self) -> Tensor:
        flat = self.layer.attn.cpb_mlp(self.layer.attn.relative_coords_table).flatten(0, -2)
        return steps.swin_table(16 * flat.sigmoid(), self.window)

    def _qkv_bias(self) -> Tensor | None:
        q, v = self.layer.attn.q_bias, self.layer.attn.v_bias
        return None if q is None else torch.cat([q, torch.zeros_like(q), v])

    def read(self) -> HostAttention:
        weights = {"qkv.weight": self.layer.attn.qkv.weight, "bias": self._table()}
        if (bias := self._qkv_bias()) is not None:
            weights["qkv.bias"] = bias
        return self._inexact("cosine attention", weights, "qkv", "q_bias", "v_bias", "cpb_mlp")


def _across_odd_shift(
    q: Tensor, k: Tensor, v: Tensor, window: Any, shift: int, table: Tensor, scale: float
) -> Tensor:
    """SRFormer's windows, where the shift cuts through the 2×2 squares that give the keys.

    One more pixel on each side of the queries' map aligns them. The keys' map then needs one more
    row and column, which an extra channel hides from every query.
    """
    q = F.pad(q, (0, 1, 0, 0, 1, 1, 1, 1), value=1)
    k, v = (F.pad(x, (0, 1, 0, 0, 0, 1, 0, 1)) for x in (k, v))
    k[:, -1, ..., -1] = k[:, :, -1, ..., -1] = -3e4
    out = ops.window_attention(q, k, v, window, (shift + 1) % window[0], table, scale=scale)
    return out[:, 1:-1, 1:-1, :, :-1]


class SRFormer(SwinIR):
    looks_for = "SRFormer: that layer, with q, kv and permuted_window_size in place of qkv"

    @staticmethod
    def matches(layer: Any) -> bool:
        return (
            _makes_masks(layer)
            and holds(layer.attn, nn.Linear, "q", "kv", "proj")
            and has(layer.attn, "permuted_window_size", "num_heads")
        )

    def attention(self, x: Tensor, norm: Norm | None) -> Tensor:
        attn, dim, shift = self.layer.attn, x.shape[3], self.layer.shift_size
        q, kv = steps.project(x, steps.joined(attn.q, attn.kv), norm).split([dim, dim // 2], 3)
        if shift % 2:  # pixels are joined after the roll
            kv = kv.roll((1, 1), (1, 2))
        squares = kv.unflatten(3, (2, -1)).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
        k, v = squares.permute(5, 0, 1, 3, 2, 4, 6).flatten(4).unflatten(4, (attn.num_heads, -1))
        table = steps.swin_table(getattr(attn, TABLE), attn.permuted_window_size)
        attend = _across_odd_shift if shift % 2 else ops.window_attention
        out = attend(q.unflatten(3, k.shape[3:]), k, v, self.window, shift, table, scale=attn.scale)
        return steps.project_add(
            out.flatten(3), steps.linear(attn.proj), None if norm is None else x
        )

    def feed_forward(self, x: Tensor, norm: Norm | None) -> Tensor:
        mlp = self.layer.mlp
        conv, act = mlp.dwconv.depthwise_conv
        if not (steps.is_gelu(mlp.act) and steps.is_gelu(act)):
            return steps.called(lambda y: mlp(y.flatten(1, 2), y.shape[1:3]).view(y.shape))(x, norm)
        return steps.local_mlp(x, norm, steps.linear(mlp.fc1), conv, steps.linear(mlp.fc2))

    def read(self) -> HostAttention:
        # Its keys and values join those of 2×2 pixels. Here one pixel stands for all four.
        q, kv = weights_of(qkv=self.layer.attn.q), weights_of(qkv=self.layer.attn.kv)
        weights = {
            name: torch.cat([q[name], *(half for half in kv[name].chunk(2) for _ in range(4))])
            for name in q
        }
        host = self._inexact("permuted attention", weights, "q", "kv")
        return replace(host, also=[self._permuted()])

    def _permuted(self) -> HostAttention:
        attn = self.layer.attn
        table = square_table(getattr(attn, TABLE), attn.permuted_window_size)
        return HostAttention(
            attn.q.in_features,
            attn.num_heads,
            "attnzoo.permuted",
            weights_of(q=attn.q, kv=attn.kv, proj=attn.proj) | {"coarse_bias": table},
            {"window_size": self.layer.window_size},
            scale=attn.scale,
            lost=other_parts(attn, "q", "kv", "proj", TABLE),
        )
