"""The contract that every block keeps."""

from typing import Any

from torch import Tensor, nn

from ..counting import traced_block_macs
from ..registry import BUILT_IN


class Attention(nn.Module):
    """Base class for blocks. Write `forward` for (B, H, W, C) maps.

    A call then checks its input, and also takes tokens: `block(tokens, size=(height, width))`.

    Args:
        dim: The channels, C. If it is left out, `build` sets it.
    """

    multiple: int = 1
    """Restorers pad an image so that the sides of this block's map are multiples of it."""

    dim: int

    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        if dim is not None:
            self.dim = positive("dim", dim)

    def __call__(self, x: Tensor, *args: Any, size: Any = None, **kwargs: Any) -> Any:
        dim = getattr(self, "dim", x.shape[-1])
        if x.ndim == 3 and size is None and args and isinstance(args[0], tuple | list):
            size, args = args[0], args[1:]
        if x.ndim in (3, 4) and any(side == 0 for side in x.shape[1:-1]):
            raise ValueError(f"{type(self).__name__} got a map with no pixels: {tuple(x.shape)}")
        if x.ndim == 3 and size is not None and x.shape[1:] == (size[0] * size[1], dim):
            return super().__call__(x.unflatten(1, size), *args, **kwargs).flatten(1, 2)
        sized = size is None or tuple(size) == tuple(x.shape[1:3])
        if x.ndim == 4 and x.shape[3] == dim and sized:
            return super().__call__(x, *args, **kwargs)
        message = (
            f"{type(self).__name__} expects (B, H, W, {dim}), or (B, H*W, {dim}) with "
            f"size=(H, W), but got {tuple(x.shape)}" + (f" with size={size}" if size else "")
        )
        if x.ndim == 4 and x.shape[1] == dim:
            message += ". For (B, C, H, W), use ChannelsFirst or pass x.permute(0, 2, 3, 1)"
        raise ValueError(message)

    def macs(self, height: int, width: int) -> int:
        """Multiply-accumulates for one map of this size. Unless declared, they are traced."""
        # Our count would miss what a subclass adds, unless that is itself adding to it.
        if type(self) in BUILT_IN or type(self).macs is not Attention.macs:
            return self._macs(height, width)
        return traced_block_macs(self, self.dim, height, width)

    def _macs(self, height: int, width: int) -> int:
        return traced_block_macs(self, self.dim, height, width)


def positive(name: str, value: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} must be a whole number above 0, not {value!r}")
    return value


def whole(name: str, value: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < 0:
        raise ValueError(f"{name} must be a whole number from 0 on, not {value!r}")
    return value


def odd(name: str, value: int) -> int:
    if positive(name, value) % 2 == 0:
        raise ValueError(f"{name} must be odd, not {value}")
    return value


def probability(name: str, value: float) -> float:
    if not isinstance(value, int | float) or isinstance(value, bool) or not 0 <= value < 1:
        raise ValueError(f"{name} must be a number from 0 to below 1, not {value!r}")
    return value


def switch(name: str, value: bool) -> bool:
    if value not in (True, False):  # a misspelt "false" would count as true
        raise ValueError(f"{name} must be true or false, not {value!r}")
    return bool(value)


def head_count(dim: int, num_heads: int | None) -> int:
    """`num_heads` checked, or by default the divisor of `dim` whose heads are nearest 32 wide."""
    if num_heads is None:
        divisors = (count for count in range(1, dim + 1) if dim % count == 0)
        return min(divisors, key=lambda count: abs(dim // count - 32))
    if dim % positive("num_heads", num_heads):
        raise ValueError(f"dim ({dim}) must be a multiple of num_heads ({num_heads})")
    return num_heads
