"""A map's tokens in tiles, so that FlexAttention can skip the blocks that no query sees."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from ..ops.box import Box, Span


class Axis(NamedTuple):
    """One axis as *slots*: each dilated sub-grid in turn, padded to whole tiles."""

    span: Span
    length: int
    tile: int

    @property
    def slots(self) -> int:
        """Those of one sub-grid."""
        steps = -(-self.length // self.span.dilation) + self.span.offset
        return steps + -steps % self.tile

    @property
    def tiles(self) -> int:
        return self.span.dilation * self.slots // self.tile

    @property
    def padding(self) -> tuple[int, int]:
        """The pixels before the map and after it."""
        before = self.span.offset * self.span.dilation
        return before, self.slots * self.span.dilation - self.length - before

    def _steps(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of both slots in the query's sub-grid, and how many that has."""
        dilation = self.span.dilation
        grid = query // self.slots if dilation > 1 else torch.zeros_like(query)
        origin = grid * self.slots + self.span.offset
        return query - origin, key - origin, (self.length + dilation - 1 - grid) // dilation

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        return self.span.sees(*self._steps(query, key))

    def bias_index(self, query: Tensor, key: Tensor) -> Tensor:
        return self.span.bias_index(*self._steps(query, key)[:2])

    def neighbours(self, of_keys: bool, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """For each tile, the tiles near it, and whether any or all of their pairs attend."""
        reach = -(-(self.span.window + self.span.halo) // self.tile)
        own = torch.arange(self.tiles, device=device)[:, None]
        near = own + torch.arange(-reach, reach + 1, device=device)
        within = torch.arange(self.tile, device=device)
        ours = own[..., None, None] * self.tile + within[:, None]
        theirs = near[..., None, None] * self.tile + within
        seen = (self.sees(theirs, ours) if of_keys else self.sees(ours, theirs)).flatten(2)
        exists = (near >= 0) & (near < self.tiles)
        return near.clamp(0, self.tiles - 1), seen.any(2) & exists, seen.all(2) & exists


class Layout(NamedTuple):
    """Tiles in row-major order, each one block of the attention matrix."""

    rows: Axis
    columns: Axis

    @classmethod
    def of(cls, box: Box, height: int, width: int, tile: tuple[int, int]) -> "Layout":
        return cls(Axis(box.rows, height, tile[0]), Axis(box.columns, width, tile[1]))

    def order(self, x: Tensor) -> Tensor:
        """(B, H, W, heads, head_dim) -> (B, heads, tokens, head_dim)"""
        x = F.pad(x, (0, 0, 0, 0, *self.columns.padding, *self.rows.padding))
        x = x.unflatten(2, (-1, self.columns.tile, self.columns.span.dilation))
        x = x.unflatten(1, (-1, self.rows.tile, self.rows.span.dilation))
        return x.permute(0, 7, 3, 1, 6, 4, 2, 5, 8).flatten(2, 7)

    def restore(self, x: Tensor) -> Tensor:
        """Undoes `order`."""
        (y, height, tall), (x_span, width, wide) = self
        x = x.unflatten(2, (y.dilation, self.rows.slots // tall, x_span.dilation, -1, tall, wide))
        x = x.permute(0, 3, 6, 2, 5, 7, 4, 1, 8).flatten(4, 6).flatten(1, 3)
        return x.narrow(1, self.rows.padding[0], height).narrow(2, self.columns.padding[0], width)

    def slots(self, token: Tensor) -> tuple[Tensor, Tensor]:
        tall, wide, across = self.rows.tile, self.columns.tile, self.columns.tiles
        tile, within = token // (tall * wide), token % (tall * wide)
        return tile // across * tall + within // wide, tile % across * wide + within % wide

    def score_mod(self, bias: Tensor | None) -> Callable[..., Tensor] | None:
        if bias is None:
            return None

        def add_bias(score: Tensor, _: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            (qy, qx), (ky, kx) = self.slots(query), self.slots(key)
            return score + bias[head, self.rows.bias_index(qy, ky), self.columns.bias_index(qx, kx)]

        return add_bias

    def block_mask(self, device: torch.device) -> BlockMask:
        """Built from each tile's neighbours: torch's own builders are quadratic in the tokens."""

        def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            (qy, qx), (ky, kx) = self.slots(query), self.slots(key)
            return self.rows.sees(qy, ky) & self.columns.sees(qx, kx)

        block = self.rows.tile * self.columns.tile
        tokens = self.rows.tiles * self.columns.tiles * block
        of_queries, of_keys = self._block_lists(False, device), self._block_lists(True, device)
        return BlockMask((tokens, tokens), *of_queries, *of_keys, (block, block), sees)

    def _block_lists(
        self, of_keys: bool, device: torch.device
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The count and the indices of each block's masked partners, then of its unmasked ones."""
        near_y, any_y, all_y = (x[:, None, :, None] for x in self.rows.neighbours(of_keys, device))
        near_x, any_x, all_x = (x[:, None] for x in self.columns.neighbours(of_keys, device))
        near = (near_y * self.columns.tiles + near_x).flatten(2).flatten(0, 1).int()

        def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
            chosen = chosen.reshape(near.shape).int()
            first = chosen.argsort(dim=1, descending=True, stable=True)
            return chosen.sum(1).int()[None, None], near.gather(1, first)[None, None]

        unmasked = all_y & all_x
        return *listed(any_y & any_x & ~unmasked), *listed(unmasked)
