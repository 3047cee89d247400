"""Copies between a strided map and dense memory.

A map is (pointer, image step, row step, column step, head step). `at` names a patch of one head:
(image, head, run of rows, run of columns, dilation).
"""

from .simd import LANES, fill, function, inline, load, load_first, prefetch, store, store_first
from .tile_layout import TILE


@inline
def _corner(source, at):
    """The patch's first pixel, and the steps to the next row and the next column."""
    data, image_step, down, across, head_step = source
    image, head, rows, columns, dilation = at
    first = image * image_step + head * head_step + rows[0] * down + columns[0] * across
    return data + first, down * dilation, across * dilation


@function
def gather(source, at, dense, width, size, padded):
    """Fills `dense`, which is (rows, width, padded), with zeros after each pixel's channels."""
    corner, down, across = _corner(source, at)
    for c in range(0, size, LANES):
        for i in range(at[2][1]):
            for j in range(at[3][1]):
                pixel = load_first(corner + (i * down + j * across + c), size - c)
                store(dense + ((i * width + j) * padded + c), pixel)


@function
def prefetch_rows(maps, at, rows, lead, size):
    """A range of `rows` of each of several maps, `lead` columns to the right of the patch."""
    for source in maps:
        corner, down, across = _corner(source, at)
        for i in range(rows[0], rows[1]):
            for j in range(lead, lead + TILE):
                for c in range(0, size + LANES - 1, LANES):
                    prefetch(corner + (i * down + j * across + min(c, size - 1)))


@function
def scatter(target, at, dense, width, size, padded, add):
    """The reverse of `gather`, or with `add`, adds to the map and clears `dense` for new sums."""
    corner, down, across = _corner(target, at)
    for c in range(0, size, LANES):
        for i in range(at[2][1]):
            for j in range(at[3][1]):
                pixel = corner + (i * down + j * across + c)
                source = dense + ((i * width + j) * padded + c)
                value = load(source)
                if add:
                    value += load_first(pixel, size - c)
                    fill(source, LANES, 0)
                store_first(pixel, size - c, value)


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
