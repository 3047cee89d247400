"""RGT: DAT's rectangles and feed-forward, in turn with attention to a much reduced map."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from ...fusion import Norm
from .. import steps
from ..adapter import HostAttention, has, holds, noise
from . import rectangles
from .dat import DATSpatial


class RGTLocal(DATSpatial):
    looks_for = "RGT: gamma, and `attn` with qkv, proj, get_v, split_size and attns"

    @staticmethod
    def matches(layer: Any) -> bool:
        attention = getattr(layer, "attn", None)
        parts = has(layer, "gamma") and has(attention, "get_v", "split_size", "attns")
        return parts and holds(attention, nn.Linear, "qkv", "proj")

    def forward(self, x: Tensor, x_size: tuple[int, int]) -> Tensor:
        return torch.addcmul(super().forward(x, x_size), x, self.layer.gamma)

    def attention(self, x: Tensor, norm: Norm | None) -> Tensor:
        onto = None if norm is None else x
        return rectangles.project_with_values(*self.rectangles(x, norm), self.layer.attn, onto)

    def feed_forward(self, x: Tensor, norm: Norm | None) -> Tensor:
        return rectangles.gated_feed_forward(self.layer.mlp, x, norm)


def _reductions(longer_side: int, training: bool) -> int:
    """How many times the map shrinks by four."""
    if training:
        return int(math.log(longer_side // 4, 4))
    return max(int(math.log(longer_side // 16, 4)), 2)


class RGTGlobal(RGTLocal):
    looks_for = "RGT's global layer: gamma, and `attn` with q, k, v, proj, reduction1 and cpe"

    @staticmethod
    def matches(layer: Any) -> bool:
        attention = getattr(layer, "attn", None)
        parts = has(layer, "gamma") and has(attention, "reduction1", "norm_act", "cpe", "num_heads")
        return parts and holds(attention, nn.Linear, "q", "k", "v", "proj")

    def attention(self, x: Tensor, norm: Norm | None) -> Tensor:
        attn = self.layer.attn
        normed = coarse = x if norm is None else steps.normalize(x, norm)
        reductions = [attn.reduction1] * _reductions(max(x.shape[1:3]), attn.training)
        for conv in (*reductions, attn.dwconv, attn.conv):
            coarse = steps.convolve(coarse, conv)
        coarse = attn.norm_act(coarse)
        queries, values = steps.project(normed, steps.linear(attn.q)), attn.v(coarse)
        maps = queries, attn.k(coarse), steps.convolve(values, attn.cpe, values)
        q, k, v = (each.unflatten(3, (attn.num_heads, -1)) for each in maps)
        out = ops.full_attention(q, k, v, scale=attn.scale).flatten(3)
        return steps.project_add(out, steps.linear(attn.proj), None if norm is None else x)

    def sample(self) -> tuple[Any, ...]:
        return noise(1, 17 * 32, self.layer.attn.proj.out_features), (17, 32)

    def read(self) -> HostAttention:
        attention = self.layer.attn
        reason = "no block equals RGT's attention to a reduced map, which complements the local"
        return HostAttention(
            attention.q.in_features, attention.num_heads, "global", {}, keep=reason
        )
