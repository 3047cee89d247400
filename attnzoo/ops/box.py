"""The geometry that sliding and window attention share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

Size = int | tuple[int, int] | list[int]
"""One number, or (rows, columns)."""

LARGEST_WINDOW = 128 * 128  # pixels, with the halo; GRL's largest stripe has half as many


class Span(NamedTuple):
    """Which keys a query sees along one axis: one run of them.

    Sizes count the pixels of the finer map, of which a token covers its map's `stride`. A *cell* is
    a token of the coarser map. A dilated axis is `dilation` dense sub-grids that don't see each
    other, and a *step* is a token's position in its sub-grid.
    """

    window: int
    sliding: bool
    shift: int = 0
    dilation: int = 1
    halo: int = 0
    zero_pad: bool = False
    """Whether a place off the map holds a zero key, and not none."""
    query_stride: int = 1
    key_stride: int = 1
    paired: bool = False
    """Whether the bias has an entry for each pair of places in a window, and not each offset."""

    @property
    def cell(self) -> int:
        return max(self.query_stride, self.key_stride)

    @property
    def queries(self) -> int:
        """How many a fixed window has."""
        return self.window // self.query_stride

    @property
    def keys(self) -> int:
        """How many a query sees, away from the map's edges."""
        return (self.window + 2 * self.halo) // self.key_stride

    @property
    def offset(self) -> int:
        """By how many queries the first fixed window starts before the map's edge."""
        return -self.shift % self.window // self.query_stride

    @property
    def bias_side(self) -> int:
        if self.paired:
            return self.queries * self.keys
        return 2 * (self.window + self.halo) // self.cell - 1

    def key_length(self, length: int) -> int:
        """The side of the keys' map, from that of the queries'."""
        return length * self.query_stride // self.key_stride

    def place(self, query: Tensor) -> Tensor:
        """Which of its fixed window's queries the one at this step is."""
        return (query + self.offset) % self.queries

    def first_key(self, query: Tensor, steps: Tensor) -> Tensor:
        """Where the run of the query at this step starts, on an axis with `steps` keys."""
        if not self.sliding:
            return self._first_fixed_key(query)
        cell = _cell_of(query, self.key_stride) - self.window // self.cell // 2
        return torch.minimum(cell * self.query_stride, steps - self.keys).clamp(min=0)

    def _first_fixed_key(self, query: Tensor) -> Tensor:
        start = (query - self.place(query)) * self.query_stride - self.halo
        return _cell_of(start, self.key_stride)

    def sees(self, query: Tensor, key: Tensor, steps: Tensor) -> Tensor:
        """Whether the query at one step sees the key at another."""
        first = self.first_key(query, steps)
        if self.zero_pad:
            return (key >= first) & (key < first + self.keys)
        return (key >= first.clamp(min=0)) & (key < torch.minimum(first + self.keys, steps))

    def bias_index(self, query: Tensor, key: Tensor) -> Tensor:
        """The entry in the bias of a pair of steps. One that doesn't attend gets any."""
        if self.paired:
            place = (key - self._first_fixed_key(query)).clamp(0, self.keys - 1)
            return self.place(query) * self.keys + place
        offset = _cell_of(query, self.key_stride) - _cell_of(key, self.query_stride)
        return (offset + self.bias_side // 2).clamp(0, self.bias_side - 1)

    def keys_per_query(self, length: int) -> int:
        """As the field counts them: a window cut off at the edge counts as whole."""
        on_map = -(-self.key_length(length) // self.dilation)
        return self.keys if self.zero_pad else min(self.keys, on_map)

    def check(self) -> None:
        for name, least in (("window", 1), ("dilation", 1), ("halo", 0)):
            value = getattr(self, name)
            if not _whole(value) or value < least:
                bound = "above 0" if least else "from 0 on"
                raise ValueError(f"the {name} must be a whole number {bound}, not {value!r}")
        if not _whole(self.shift) or not 0 <= self.shift < self.window:
            raise ValueError(f"the shift must be from 0 to {self.window - 1}, not {self.shift!r}")
        if self.cell > 1:
            self._check_cells()
        if self.sliding and self.window // self.cell % 2 == 0:
            cells = f" ({self.window // self.cell} on the coarser map)" if self.cell > 1 else ""
            raise ValueError(
                f"a sliding window needs a centre, so an odd size, not {self.window}{cells}"
            )

    def _check_cells(self) -> None:
        maps = f"one map is {self.cell} times as fine as the other"
        if self.dilation > 1:
            raise ValueError(f"a dilation needs q and k on maps of one size, but {maps}")
        for name in ("window", "shift", "halo"):
            if (value := getattr(self, name)) % self.cell:
                raise ValueError(f"{maps}, so the {name} must be a multiple of that, not {value}")


class Box(NamedTuple):
    """Which keys a query sees: those within its span along both axes."""

    rows: Span
    columns: Span

    @staticmethod
    def around(window: Size, dilation: Size = 1) -> "Box":
        """Sliding windows."""
        (height, width), (down, across) = pair("window", window), pair("dilation", dilation)
        return Box(Span(height, True, 0, down), Span(width, True, 0, across))

    @staticmethod
    def fixed(
        window: Size, shift: Size = 0, *, dilation: Size = 1, halo: Size = 0, zero_pad: bool = False
    ) -> "Box":
        """Swin's windows."""
        sizes = pair("window", window), pair("shift", shift)
        axes = zip(*sizes, pair("dilation", dilation), pair("halo", halo), strict=True)
        return Box(*[Span(w, False, s, d, h, bool(zero_pad)) for w, s, d, h in axes])

    def between(self, queries: tuple[int, ...], keys: tuple[int, ...]) -> "Box":
        """This box for maps of these sizes."""
        spans = []
        for span, ours, theirs in zip(self, queries, keys, strict=True):
            if ours == theirs:
                spans.append(span)
            elif ours and theirs and theirs % ours == 0:
                spans.append(span._replace(query_stride=int(theirs // ours)))
            elif ours and theirs and ours % theirs == 0:
                spans.append(span._replace(key_stride=int(ours // theirs)))
            else:
                raise ValueError(
                    f"the maps of q and k must differ by a whole factor along each axis, but are "
                    f"{queries[0]}×{queries[1]} and {keys[0]}×{keys[1]}"
                )
        return Box(*spans)

    @property
    def sliding(self) -> bool:
        return self.rows.sliding

    @property
    def plain(self) -> bool:
        """Whether it is square, with no halo, a bias by offset, and q and k on one map."""
        return self.rows == self.columns == Span(*self.rows[:4])

    def bias_shape(self, heads: int) -> tuple[int, int, int]:
        return heads, self.rows.bias_side, self.columns.bias_side

    def keys_per_query(self, height: int, width: int) -> int:
        """On a map of queries of this size."""
        return self.rows.keys_per_query(height) * self.columns.keys_per_query(width)

    def check(self) -> None:
        self.rows.check()
        self.columns.check()
        height, width = (span.window + 2 * span.halo for span in self)
        if height * width > LARGEST_WINDOW:
            raise ValueError(
                f"a window holds at most {LARGEST_WINDOW:,} pixels (128×128) with its halo, "
                f"not {height}×{width}; `full_attention` and the block `global` see a whole map"
            )


def pair(name: str, size: Size) -> tuple[int, int]:
    """A `Size` as (rows, columns)."""
    if not isinstance(size, tuple | list):
        return size, size
    if len(size) != 2:
        raise ValueError(f"the {name} must be one number or (rows, columns), not {size!r}")
    return size[0], size[1]


def _whole(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _cell_of(step: Tensor, tokens: int) -> Tensor:
    return step if tokens == 1 else step // tokens  # an exported division is several operators
