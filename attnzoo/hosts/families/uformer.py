"""Uformer: Swin's layer on square maps, with a convolution in its feed-forward."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...fusion import Norm
from .. import steps
from ..adapter import Adapter, Declined, HostAttention, has, holds, noise, other_parts, weights_of
from ..bridge import TokenBridge
from ..carry import square_table
from .swin import TABLE


def _side(tokens: Tensor) -> int:
    return int(math.sqrt(tokens.shape[1]))


class PlainLayer(nn.Module):
    """What a swapped layer becomes, since its own `forward` never tells `attn` the map's size."""

    norm1: nn.Module
    attn: nn.Module
    norm2: nn.Module
    mlp: nn.Module
    drop_path: nn.Module

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is not None:
            raise ValueError("a Uformer whose attention was swapped takes no mask")
        x = x + self.drop_path(self.attn(self.norm1(x), _side(x), _side(x)))
        return x + self.drop_path(self.mlp(self.norm2(x)))


class Uformer(Adapter):
    looks_for = f"Uformer: win_size, modulator, and `attn` with qkv.to_q, qkv.to_kv and {TABLE}"

    @staticmethod
    def matches(layer: Any) -> bool:
        return (
            has(layer, "attn", "win_size", "shift_size", "modulator")
            and has(layer.attn, "qkv", "proj", "num_heads", "scale", TABLE)
            and holds(layer.attn.qkv, nn.Linear, "to_q", "to_kv")
        )

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        layer = self.layer
        if mask is not None or getattr(layer, "cross_modulator", None) is not None:
            raise Declined("it has a mask, or attends to a cross modulator")
        x = steps.as_map(x, (_side(x), _side(x)))
        attention = self.attention if layer.modulator is None else steps.called(self._modulated)
        x = steps.residual(x, steps.norm(layer.norm1), attention, layer.drop_path)
        x = steps.residual(x, steps.norm(layer.norm2), self.feed_forward, layer.drop_path)
        return x.flatten(1, 2)

    def attention(self, x: Tensor, norm: Norm | None) -> Tensor:
        attn, window = self.layer.attn, self.layer.win_size
        projections = steps.joined(attn.qkv.to_q, attn.qkv.to_kv), steps.linear(attn.proj)
        table = steps.swin_table(getattr(attn, TABLE), (window, window))
        return steps.windows(
            x, norm, *projections, table, window, self.layer.shift_size, attn.scale
        )

    def _modulated(self, x: Tensor) -> Tensor:
        """Each place in a window has a learned vector, which is added first."""
        window, shift = self.layer.win_size, self.layer.shift_size
        vectors = self.layer.modulator.weight.view(window, window, -1).roll((shift, shift), (0, 1))
        tiles = x.unflatten(2, (-1, window)).unflatten(1, (-1, window)) + vectors[:, None]
        return self.attention(tiles.reshape(x.shape), None)

    def feed_forward(self, x: Tensor, norm: Norm | None) -> Tensor:
        mlp = self.layer.mlp
        if type(getattr(mlp, "eca", None)) is not nn.Identity or not steps.is_gelu(mlp.dwconv[1]):
            return steps.feed_forward(mlp)(x, norm)
        (fc1, act), (fc2,) = mlp.linear1, mlp.linear2
        hidden = steps.convolve(act(steps.project(x, steps.linear(fc1), norm)), mlp.dwconv[0])
        return steps.project_add(hidden, steps.linear(fc2), None if norm is None else x, gelu=True)

    def sample(self) -> tuple[Any, ...]:
        return (noise(1, 4 * self.layer.win_size**2, self.layer.attn.proj.out_features),)

    def read(self) -> HostAttention:
        layer, attn = self.layer, self.layer.attn
        q, kv = weights_of(qkv=attn.qkv.to_q), weights_of(qkv=attn.qkv.to_kv)
        weights = {name: torch.cat([q[name], kv[name]]) for name in q} | weights_of(proj=attn.proj)
        crosses = getattr(layer, "cross_modulator", None) is not None
        return HostAttention(
            attn.proj.out_features,
            attn.num_heads,
            "window",
            weights | {"bias": square_table(getattr(attn, TABLE), (layer.win_size,) * 2)},
            {"window_size": layer.win_size, "shift": layer.shift_size},
            scale=attn.scale,
            lost=other_parts(attn, "qkv", "proj", TABLE)
            + ["modulator"] * (layer.modulator is not None),
            keep="a swap would bypass its cross modulator" if crosses else "",
        )

    def place(self) -> Mapping[str, Any]:
        stage = re.search(r"(en|de)coderlayer_(\d)", self.name)
        if stage is None:
            return {"level": 4}
        return {"level": int(stage[2]) if stage[1] == "en" else 3 - int(stage[2])}

    def install(self, block: nn.Module, exact: bool) -> None:
        self.layer.modulator = None
        self.layer.attn = TokenBridge(block, self.layer.attn)
        self.layer.__class__ = PlainLayer
