"""The geometry that sliding and window attention share."""

from typing import NamedTuple

import torch
from torch import Tensor


class Box(NamedTuple):
    """Which keys a query sees: along each axis, one span of at most `window` of them.

    A dilated map is `dilation`² dense sub-grids that don't see each other. A *step* is a position
    along one axis of such a sub-grid. `shift` is Swin's, and only for fixed windows.
    """

    window: int
    sliding: bool
    shift: int = 0
    dilation: int = 1

    @property
    def offset(self) -> int:
        """How far the first fixed window starts before the map's edge."""
        return -self.shift % self.window

    def first_key(self, step: Tensor, steps: Tensor) -> Tensor:
        """Where the span of the query at `step` starts, on an axis with this many `steps`."""
        if self.sliding:
            return torch.minimum(step - self.window // 2, steps - self.window).clamp(min=0)
        return (step + self.offset) // self.window * self.window - self.offset

    def sees(self, query: Tensor, key: Tensor, steps: Tensor) -> Tensor:
        """Whether the query at one step sees the key at another."""
        first = self.first_key(query, steps)
        return (key >= first.clamp(min=0)) & (key < torch.minimum(first + self.window, steps))

    def bias_index(self, query: Tensor, key: Tensor) -> Tensor:
        """The place in the bias table, along one axis, of a pair of steps."""
        return (query - key + self.window - 1).clamp(0, 2 * self.window - 2)

    def bias_shape(self, heads: int) -> tuple[int, int, int]:
        return heads, 2 * self.window - 1, 2 * self.window - 1

    def keys_per_query(self, height: int, width: int) -> int:
        """As the field counts them: a window cut off at the edge counts as whole."""
        rows, columns = (min(self.window, -(-side // self.dilation)) for side in (height, width))
        return rows * columns

    def check(self) -> None:
        for name in ("window", "dilation"):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"the {name} must be a whole number above 0, not {value!r}")
        if self.sliding and self.window % 2 == 0:
            raise ValueError(f"a sliding window needs a centre, so an odd size, not {self.window}")
        if not isinstance(self.shift, int) or not 0 <= self.shift < self.window:
            raise ValueError(f"the shift must be from 0 to {self.window - 1}, not {self.shift!r}")
