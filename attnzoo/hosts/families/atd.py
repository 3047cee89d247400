"""ATD: Swin's windows, beside attention to a dictionary and among pixels nearest one entry."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from ...blocks.order import Order, mirrored, round_up
from ...fusion import Norm
from ...fusion.packing import unpack_qkv
from .. import steps
from ..adapter import Adapter, HostAttention, has, holds, noise, other_parts, weights_of
from ..carry import square_table
from .hat import _by_offset, _index
from .swin import TABLE, has_square_windows


def _by_category(similarity: Tensor, size: Any, run: tuple[int, int]) -> Order:
    """Runs of pixels, one below another. The last is filled with its mirror image."""
    batch, count = similarity.shape[:2]
    # Ties decide which pixels share a run, so this must be the host's own unstable sort.
    ranked = similarity.argmax(-1).sort(stable=False).indices
    slots = torch.arange(round_up(count, run[0] * run[1]), device=ranked.device)
    back = torch.zeros_like(ranked).scatter(1, ranked, slots[:count].expand_as(ranked))
    return Order(ranked[:, mirrored(slots, count)].view(batch, -1, run[1]), back.view(batch, *size))


def _in_categories(attention: Any, packed: Tensor, similarity: Tensor) -> Tensor:
    length = min(similarity.shape[1], attention.category_size)
    # Kernels work on square tiles.
    rows = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    run = rows, length // rows
    order = _by_category(similarity, packed.shape[1:3], run)
    q, k, v = unpack_qkv(order.apply(packed).unflatten(3, (3, attention.num_heads, -1)))
    scale = attention.logit_scale.clamp(max=math.log(100)).exp()
    return order.undo(ops.window_attention(q, k, v, run, scale=scale).flatten(3))


def _refined(layer: Any, dictionary: Tensor, x: Tensor, similarity: Tensor) -> Tensor:
    """Each entry moves towards the pixels that are like it."""
    if layer.is_last:
        return dictionary
    kept = layer.sigma.sigmoid()
    return kept * dictionary + (1 - kept) * (layer.norm3(similarity.mT).softmax(-1) @ x)


class SwappedLayer(nn.Module):
    """A block in place of the windows, which the host's `forward` gives q, k and v and not x."""

    def forward(
        self: Any, x: Tensor, td: Tensor, x_size: Any, params: Any
    ) -> tuple[Tensor, Tensor]:
        normed = self.norm1(x)
        looked_up, similarity = self.attn_atd(normed, td, x_size)
        x = x + self.attn(normed.unflatten(1, x_size)).flatten(1, 2) + looked_up
        x = x + self.attn_aca(self.wqkv(normed), similarity, x_size)
        x = x + self.convffn(self.norm2(x), x_size)
        return x, _refined(self, td, x, similarity)


class ATD(Adapter):
    looks_for = "ATD: window_size, shift_size, wqkv, attn_win, attn_atd, attn_aca and convffn"

    @staticmethod
    def matches(layer: Any) -> bool:
        parts = has(layer, "attn_win", "attn_atd", "attn_aca", "convffn")
        return parts and has_square_windows(layer) and holds(layer, nn.Linear, "wqkv")

    def forward(self, x: Tensor, td: Tensor, x_size: Any, params: Any) -> tuple[Tensor, Tensor]:
        layer, x = self.layer, steps.as_map(x, x_size)
        normed = steps.normalize(x, steps.norm(layer.norm1))
        looked_up, similarity = layer.attn_atd(normed.flatten(1, 2), td, x_size)
        packed = steps.project(normed, steps.linear(layer.wqkv))
        x = x + looked_up.view(x.shape)
        for attention, out in (
            (layer.attn_win, self._in_windows(packed, params["rpi_sa"])),
            (layer.attn_aca, _in_categories(layer.attn_aca, packed, similarity)),
        ):
            x = steps.project_add(out, steps.linear(attention.proj), x)
        x = steps.residual(x, steps.norm(layer.norm2), self.feed_forward).flatten(1, 2)
        return x, _refined(layer, td, x, similarity)

    def _in_windows(self, packed: Tensor, index: Tensor) -> Tensor:
        attn, window, shift = self.layer.attn_win, self.layer.window_size, self.layer.shift_size
        q, k, v = unpack_qkv(packed.unflatten(3, (3, attn.num_heads, -1)))
        table = _by_offset(getattr(attn, TABLE), index, window, window)
        return ops.window_attention(q, k, v, window, shift, table, scale=attn.scale).flatten(3)

    def feed_forward(self, x: Tensor, norm: Norm | None) -> Tensor:
        mlp = self.layer.convffn
        conv = mlp.dwconv.depthwise_conv[0]
        return steps.local_mlp(x, norm, steps.linear(mlp.fc1), conv, steps.linear(mlp.fc2))

    def sample(self) -> tuple[Any, ...]:
        layer, window, dim = self.layer, self.layer.window_size, self.layer.wqkv.in_features
        layer.attn_aca.category_size = 3 * window**2 // 4  # so that the last run is not full
        x, size = noise(1, 2 * window**2, dim), (window, 2 * window)
        mask = steps.swin_mask(size, window, layer.shift_size, x)
        params = {"attn_mask": mask, "rpi_sa": _index(window, window)}
        return x, noise(1, layer.num_tokens, dim), size, params

    def read(self) -> HostAttention:
        layer, attn = self.layer, self.layer.attn_win
        table = square_table(getattr(attn, TABLE), attn.window_size)
        return HostAttention(
            layer.wqkv.in_features,
            attn.num_heads,
            "window",
            weights_of(qkv=layer.wqkv, proj=attn.proj) | {"bias": table},
            {"window_size": layer.window_size, "shift": layer.shift_size},
            scale=attn.scale,
            lost=other_parts(attn, "proj", TABLE),
        )

    def install(self, block: nn.Module, exact: bool) -> None:
        del self.layer.attn_win
        self.layer.__class__ = SwappedLayer
        self.layer.attn = block
