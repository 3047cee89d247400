import math
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..dispatch.fusable import fusable
from ..ops import window_attention
from ..ops.box import LARGEST_WINDOW
from ..ops.precision import no_autocast, wide_dtype
from ..registry import register
from .base import positive
from .heads import QKVOptions
from .order import Order, mirrored, round_up
from .qkv import QKVAttention, swin_linear


class Dictionary(nn.Module):
    """Learned tokens, to which each pixel attends by the cosine of narrow queries and keys."""

    def __init__(self, dim: int, count: int, reduced_dim: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(count, dim))
        self.query, self.key = swin_linear(dim, reduced_dim), swin_linear(dim, reduced_dim)
        self.value = swin_linear(dim, dim)
        self.sharpness = nn.Parameter(torch.full((count,), 0.5))

    def logits(self, queries: Tensor) -> Tensor:
        """In float32 at least, since rounding would make ties of the nearest tokens."""
        wide = wide_dtype(queries)
        with no_autocast(queries):
            gain = 1 + self.sharpness.to(wide).clamp(0, 1) * math.log(len(self.tokens))
            keys = F.normalize(self.key(self.tokens).to(wide), dim=-1) * gain[:, None]
            return F.linear(F.normalize(queries.to(wide), dim=-1), keys)


@register(
    "category",
    aliases=("atd",),
    paper="Zhang et al. 2024 (ATD)",
    complexity="O(N·(category_size + num_tokens + log N))",
    departures=(
        "No window attention beside it. Each layer has its own dictionary, which is not refined "
        "for each image. The sort is stable, and a map smaller than a run is mirrored to fill it"
    ),
)
class CategoryAttention(QKVAttention):
    """Attention to a learned dictionary, and among pixels that are nearest one entry (ATD).

    Args:
        dim, num_heads, **options: As for `QKVAttention`.
        category_size: The length of the runs into which the sorted pixels are cut.
        num_tokens: The dictionary's entries.
        reduced_dim: The width in which pixels are compared with them.
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        category_size: int = 128,
        num_tokens: int = 64,
        reduced_dim: int = 8,
        **options: Unpack[QKVOptions],
    ) -> None:
        super().__init__(dim, num_heads=num_heads, **options)
        self.category_size = size = positive("category_size", category_size)
        if size > LARGEST_WINDOW:
            raise ValueError(f"category_size must be at most {LARGEST_WINDOW:,}, not {size:,}")
        self.num_tokens = positive("num_tokens", num_tokens)
        self.reduced_dim = positive("reduced_dim", reduced_dim)
        # Kernels work on square tiles, so a run is laid out as nearly square as it can be.
        rows = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
        self.run = rows, size // rows
        self.dictionary = Dictionary(dim, num_tokens, reduced_dim)
        self.logit_scale = nn.Parameter(torch.full((1,), math.log(10)))

    @fusable
    def forward(self, x: Tensor) -> Tensor:
        dictionary = self.dictionary
        logits = dictionary.logits(dictionary.query(x))
        order, values = self.order(logits), dictionary.value(dictionary.tokens)
        among = order.undo(super().forward(order.apply(x)))
        return among + logits.softmax(-1).to(values.dtype) @ values

    def order(self, logits: Tensor) -> Order:
        """By nearest entry, then by place. The last run is filled with its mirror image."""
        batch, height, width = logits.shape[:3]
        count, columns = height * width, self.run[1]
        place = torch.arange(count, device=logits.device)
        # No two are equal, so the order is the same on every device, and in ONNX.
        ranked = (logits.argmax(-1).flatten(1) * count + place).argsort()
        back = torch.zeros_like(ranked).scatter(1, ranked, place.expand_as(ranked))
        rows = (count + self.category_size - 1) // self.category_size * self.run[0]
        slots = mirrored(torch.arange(rows * columns, device=logits.device), count)
        forth = ranked.index_select(1, slots)
        return Order(forth.view(batch, rows, columns), back.view(batch, height, width))

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return window_attention(q, k, v, self.run, scale=self.temperature())

    def temperature(self) -> Tensor:
        return self.logit_scale.clamp(max=math.log(100)).exp()

    def _macs(self, height: int, width: int) -> int:
        size, tokens, reduced = self.category_size, self.num_tokens, self.reduced_dim
        each = self.dim * reduced + tokens * (reduced + self.dim)
        dictionary = height * width * each + tokens * self.dim * (reduced + self.dim)
        return self.macs_with(1, round_up(height * width, size), size) + dictionary
