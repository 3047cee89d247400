"""A call without its values and its image size: all that a kernel may be compiled for."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .registry import Operator

ALIGNMENT = 16  # bytes, by which a GPU's compiler tells pointers apart


class Map(NamedTuple):
    """A (B, H, W, *shape) tensor, whose pixels are `spacing` elements apart."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    spacing: int
    offset: int


class Weight(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


class Variant(NamedTuple):
    backend: str
    operator: str
    device: torch.device
    autocast: torch.dtype | None
    gradients: bool
    arguments: tuple[Any, ...]

    @property
    def dtype(self) -> torch.dtype:
        """The least precise type that the call computes in."""
        dtypes = [x.dtype for x in leaves(self.arguments) if isinstance(x, Map | Weight)]
        floats = [dtype for dtype in dtypes if dtype.is_floating_point]
        return max([*floats, self.autocast or torch.float64], key=lambda x: torch.finfo(x).eps)

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        passes = ", with gradients" if self.gradients else ""
        return f"{self.operator}{_briefly(self.arguments)} in {dtype}{passes}"


def _briefly(x: Any) -> str:
    if isinstance(x, Map | Weight):
        return "×".join(map(str, x.shape))
    if not isinstance(x, tuple):
        return str(x)
    name = "" if type(x) is tuple else type(x).__name__
    return f"{name}({', '.join(_briefly(item) for item in x if item is not float)})"


_recent: dict[tuple[Any, ...], Variant] = {}


def variant_of(backend: str, op: Operator, args: tuple[Any, ...]) -> Variant:
    device, gradients = args[0].device, torch.is_grad_enabled()
    autocast = torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if autocast else None
    call = backend, op.name, device, dtype, gradients
    # A model repeats its calls, and describing one takes as long as launching a small kernel.
    plain = not torch.compiler.is_compiling() and type(args[0]) is Tensor
    key = (call, _layouts(args)) if plain else None
    if key is not None and (known := _recent.get(key)):
        return known
    arguments = [_described(x, op.maps[index], gradients) for index, x in enumerate(args)]
    variant = Variant(*call, tuple(arguments))
    if key is not None:
        if len(_recent) > 4096:
            _recent.clear()
        _recent[key] = variant
    return variant


def _layouts(values: tuple[Any, ...]) -> tuple[Any, ...]:
    found: list[Any] = []
    for x in values:
        if isinstance(x, Tensor):
            found.append((x.shape, x.stride(), x.storage_offset(), x.dtype, x.requires_grad))
        else:
            found.append(_layouts(x) if isinstance(x, tuple) else x)
    return tuple(found)


def _described(x: Any, is_map: bool, gradients: bool) -> Any:
    if isinstance(x, tuple):
        return rebuilt(type(x), [_described(item, is_map, gradients) for item in x])
    if isinstance(x, float):
        return float  # a scale or an epsilon, for whose value nothing is compiled
    if not isinstance(x, Tensor):
        return x
    wanted = gradients and x.requires_grad
    if not is_map:
        return Weight(tuple(map(int, x.shape)), x.dtype, wanted)
    pixel_axes = min(x.ndim - 1, 3)
    shape = tuple(map(int, x.shape[pixel_axes:]))  # a trace's sizes are not plain numbers
    channels, spacing = math.prod(shape), int(x.stride(pixel_axes - 1)) if pixel_axes else 0
    # Anything but a slice of a wider map is copied, and then dense.
    sliced = x.stride(-1) == 1 and channels < spacing <= 8 * channels
    offset = 0 if torch.compiler.is_compiling() else int(x.storage_offset())
    offset %= ALIGNMENT // x.element_size()
    return Map(shape, x.dtype, wanted, spacing if sliced else channels, offset)


def rebuilt(kind: Any, items: list[Any]) -> Any:
    """A tuple, or a named tuple of this `kind`."""
    return tuple(items) if kind is tuple else kind(*items)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`value`, with `function` applied to everything inside its tuples."""
    if isinstance(value, tuple) and not isinstance(value, Map | Weight):
        return rebuilt(type(value), [mapped(function, item) for item in value])
    return function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, value)
    return found


def without_sizes(value: Any) -> Any:
    """For a backend whose machine code is the same for every width and window."""
    if isinstance(value, Map | Weight):
        return value.dtype, value.requires_grad
    return 0 if type(value) is int else value
