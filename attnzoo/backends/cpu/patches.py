"""Copies between a strided map and dense memory.

`at` names a patch of one head: (image, head, run of rows, run of columns, both dilations).
Dense memory is (rows, `width`, padded channels).
"""

from typing import Any, NamedTuple

from torch import Tensor

from .launch import strided
from .simd import (
    LANES,
    fill,
    function,
    inline,
    load,
    load_first,
    prefetch,
    store,
    store_first,
    whole_vectors,
)
from .tile_layout import TILE


class HeadMap(NamedTuple):
    """A (B, H, W, heads, size) tensor with dense heads, and the steps along its other axes."""

    data: Any
    image: int
    down: int
    across: int
    head: int
    size: int
    padded: int  # `size` in whole vectors


def head_map(x: Tensor) -> HeadMap:
    return HeadMap._make((*strided(x), x.shape[4], whole_vectors(x.shape[4])))


@inline
def _corner(source, at):
    """The patch's first pixel, and the steps to the next row and the next column."""
    image, head, rows, columns, dilation = at
    first = image * source.image + head * source.head
    first += rows[0] * source.down + columns[0] * source.across
    return source.data + first, source.down * dilation[0], source.across * dilation[1]


@function
def gather(source, at, dense, width):
    """Fills `dense`, with zeros after each pixel's channels."""
    corner, down, across = _corner(source, at)
    for c in range(0, source.size, LANES):
        for i in range(at[2][1]):
            for j in range(at[3][1]):
                pixel = load_first(corner + (i * down + j * across + c), source.size - c)
                store(dense + ((i * width + j) * source.padded + c), pixel)


@function
def prefetch_rows(maps, at, first, end):
    """These rows of a patch, in each of several maps."""
    for source in maps:
        corner, down, across = _corner(source, at)
        for i in range(first, end):
            for j in range(at[3][1]):
                for c in range(0, source.size + LANES - 1, LANES):
                    prefetch(corner + (i * down + j * across + min(c, source.size - 1)))


@function
def scatter(target, at, dense, width, add):
    """The reverse of `gather`, which may `add` to the map."""
    corner, down, across = _corner(target, at)
    for c in range(0, target.size, LANES):
        for i in range(at[2][1]):
            for j in range(at[3][1]):
                pixel = corner + (i * down + j * across + c)
                value = load(dense + ((i * width + j) * target.padded + c))
                if add:
                    value += load_first(pixel, target.size - c)
                store_first(pixel, target.size - c, value)


@function
def clear(like, at, dense, width):
    """Zeros, where `gather` would put the patch."""
    for i in range(at[2][1]):
        fill(dense + i * width * like.padded, at[3][1] * like.padded, 0)


@function
def read_lanes(source, at, spare):
    """A tile of a map with one channel, as a vector."""
    corner, down, across = _corner(source, at)
    fill(spare, LANES, 0)
    for i in range(at[2][1]):
        for j in range(at[3][1]):
            spare[i * TILE + j] = corner[i * down + j * across]
    return load(spare)


@function
def write_lanes(target, at, vector, spare):
    corner, down, across = _corner(target, at)
    store(spare, vector)
    for i in range(at[2][1]):
        for j in range(at[3][1]):
            corner[i * down + j * across] = spare[i * TILE + j]
