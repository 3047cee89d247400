"""Box attention on a flat list of tiles, with one bias for all the tiles that are alike."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attnzoo.backends.halo_tiles import Axis, tiled_axis, with_zero_key
from attnzoo.ops.box import Box, Span
from restorers.exporting.steps import shared_out, take, unrolled


class Kinds(NamedTuple):
    """Along one axis, the tiles away from its ends all see their keys alike."""

    of_tile: Tensor  # (tiles,)
    bias_index: Tensor  # (kinds, queries, keys). One past the table's end is a key that isn't seen


def kinds_of(span: Span, axis: Axis) -> Kinds:
    (tiles, size), length = axis.queries.shape, axis.place.shape[0]
    per_grid, dilated = tiles // span.dilation, span.dilation > 1
    reach = span.window // span.cell // 2 * span.cell if span.sliding else span.halo
    margin = reach // span.query_stride
    first = -(-(span.offset + margin) // size)  # the kind of the inner tiles
    count = first + 2 + -(-(margin + dilated) // size)
    tile, kind = torch.arange(tiles), torch.arange(count)
    grid = tile // per_grid
    step = tile - grid * per_grid
    of_tile = torch.where(step <= first, step, (step - per_grid + count).clamp(min=first))
    examples = torch.where(kind <= first, kind, kind + per_grid - count).clamp(0, per_grid - 1)
    if dilated:  # the later sub-grids may be a step shorter
        of_tile = of_tile + (grid > (length - 1) % span.dilation) * count
        examples = torch.cat([examples, examples + (tiles - per_grid)])
    bias_index = torch.where(axis.seen, axis.bias_index, span.bias_side)
    return Kinds(of_tile, bias_index.index_select(0, examples))


def tiled_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    box: Box,
    scale: float,
    need_lse: bool = False,
    prune: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """`need_lse` gives each head one more channel for it. `prune` may change the logits."""
    batch, height, width, heads = q.shape[:4]
    rows, columns = tiled_axis(box.rows, height, q.device), tiled_axis(box.columns, width, q.device)
    (down, tall), (across, wide) = rows.queries.shape, columns.queries.shape
    row_kinds, column_kinds = kinds_of(box.rows, rows), kinds_of(box.columns, columns)
    table = q.new_zeros(box.bias_shape(1)) if bias is None else bias
    biases = _biases(table, row_kinds.bias_index, column_kinds.bias_index)
    k, v = with_zero_key(k, box), with_zero_key(v, box)

    _, _, queries, keys = biases.shape
    pixels = queries * box.rows.query_stride * box.columns.query_stride
    tile = shared_out(batch * down * across, heads * queries * keys, pixels)
    row = tile // across
    image = row // down
    y, x = row - image * down, tile - row * across
    kind = take(row_kinds.of_tile, y) * len(column_kinds.bias_index) + take(column_kinds.of_tile, x)
    query_at = _pixels(q, image, take(rows.queries, y), take(columns.queries, x))
    key_at = _pixels(k, image, take(rows.keys, y), take(columns.keys, x))
    q, k, v = (each.flatten(0, 2) for each in (q, k, v))

    def attend(step: Tensor) -> Tensor:
        own, near = take(query_at, step), take(key_at, step)
        logits = take(q, own).transpose(1, 2) @ take(k, near).permute(0, 2, 3, 1)
        # Not q * scale: OpenVINO 2026.5 gave garbage for that, where q came from seven axes.
        logits = logits * scale + take(biases, take(kind, step))
        if prune is not None:
            logits = prune(logits)
        weights = logits.softmax(-1)
        out = weights @ take(v, near).transpose(1, 2)
        if need_lse:
            out = torch.cat([out, logits.amax(-1, True) - weights.amax(-1, True).log()], -1)
        return out.transpose(1, 2)

    ys = rows.place // tall * (across * queries) + rows.place % tall * wide
    xs = columns.place // wide * queries + columns.place % wide
    starts = torch.arange(batch) * (down * across * queries)
    return take(unrolled(attend, len(tile)).flatten(0, 1), starts[:, None, None] + ys[:, None] + xs)


def _biases(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """(row kinds · column kinds, heads, queries, keys)"""
    table = F.pad(table, (0, 1, 0, 1), value=-torch.inf)
    pairs = table.index_select(2, columns.flatten()).index_select(1, rows.flatten())
    pairs = pairs.view(-1, *rows.shape, *columns.shape).permute(1, 4, 0, 2, 5, 3, 6)
    return pairs.reshape(len(rows) * len(columns), len(table), rows.shape[1] * columns.shape[1], -1)


def _pixels(like: Tensor, image: Tensor, ys: Tensor, xs: Tensor) -> Tensor:
    """(steps, tiles, tokens): each tile's places among all the pixels of a batch."""
    starts = (image[..., None] * like.shape[1] + ys) * like.shape[2]
    return (starts[..., None] + xs[:, :, None]).flatten(2)
