"""What every kernel's launcher and body need."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .backend import INTERPRETING, hardware

INTERPRETED = tl.constexpr(INTERPRETING)
LOG2E = tl.constexpr(1.4426950408889634)


class Constants:
    """Base for frozen dataclasses whose whole numbers and properties a kernel is compiled for.

    A field may itself be `Constants`.
    """


class _Compiled:
    """`Constants` in the form that Triton's compiler reads."""

    def __init__(self, plan: Constants) -> None:
        values = {name: getattr(plan, name) for name in dir(plan) if not name.startswith("_")}
        known: dict[str, Any] = {name: x for name, x in values.items() if isinstance(x, int)}
        known |= {name: _compiled(x) for name, x in values.items() if isinstance(x, Constants)}
        vars(self).update({name: tl.constexpr(value) for name, value in known.items()})
        self._key = "_".join(f"{name}{value}" for name, value in known.items())

    def __repr__(self) -> str:
        return self._key  # Triton's cache tells kernels apart by this


_compiled = cache(_Compiled)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Runs `kernel` on the device of its first argument, with a pipeline that fits there."""
    if not INTERPRETED:
        args = tuple(_compiled(x) if isinstance(x, Constants) else x for x in args)
        options = {
            key: _compiled(x) if isinstance(x, Constants) else x for key, x in options.items()
        }
    with torch.cuda.device_of(args[0]):
        for stages in range(options.pop("num_stages", 1), 0, -1):
            try:
                kernel[grid](*args, num_stages=stages, **options)
                return
            except triton.OutOfResources:
                if stages == 1:
                    raise


def splits_for(x: Tensor, jobs: int, per_multiprocessor: int, most: int) -> int:
    """Into how many programs to split each of `jobs` long sums, to fill the GPU that holds `x`."""
    return max(min(per_multiprocessor * hardware(x.device).multiprocessors // jobs, most), 1)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def block_size(size: int) -> int:
    """The smallest side of a `tl.dot` operand that holds `size`."""
    return max(16, 1 << (size - 1).bit_length())


def pixel_rows(x: Tensor) -> tuple[Tensor, int]:
    """A (B, H, W, ...) map as evenly spaced, dense pixels, and their spacing.

    A slice of a wider map, such as q in a fused projection, is that already and is not copied.
    """
    channels = x.shape[3:].numel()
    spacing = max(next((x.stride(i) for i in (2, 1, 0) if x.shape[i] > 1), channels), channels)
    expected = 1
    for axis in reversed(range(x.ndim)):
        expected = spacing if axis == 2 else expected
        # Offsets within a tile are 32-bit, which bounds the spacing.
        if (x.shape[axis] > 1 and x.stride(axis) != expected) or spacing > 8 * channels:
            return x.contiguous(), channels
        expected *= x.shape[axis]
    return x, spacing


def pixel_pair(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, int]:
    """`pixel_rows` for two maps that one kernel treats alike, so with one spacing."""
    (k, spacing), (v, other) = pixel_rows(k), pixel_rows(v)
    return (k, v, spacing) if spacing == other else pixel_pair(k.contiguous(), v.contiguous())


@triton.jit
def dot(a, b, acc=None):
    """a @ b + acc, with float32 operands kept at full precision.

    In a pipelined loop that carries `acc`, a loaded operand must have no other use: Triton 3.6
    then refills its buffer while the product may still be reading it. Nor may several products
    share an `a` that was converted in registers, which the next round overwrites too early.
    """
    return tl.dot(a, b, acc, input_precision="tf32x3" if a.dtype == tl.float32 else "tf32")


@triton.jit
def zeros(PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A tuple of accumulators. Blocks are powers of two, so 192 columns are three blocks of 64."""
    blocks = ()
    for _ in tl.static_range(PARTS):
        blocks += (tl.zeros([ROWS, COLUMNS], tl.float32),)
    return blocks


@triton.jit
def load_block(
    X, row, column, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A block of a dense matrix, with zeros beyond its edges."""
    rows = row + tl.arange(0, ROWS)
    return load_rows(X, rows * WIDTH, rows < HEIGHT, column, WIDTH, COLUMNS)


@triton.jit
def load_rows(X, offsets, valid, first, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """`BLOCK` channels from `first` on, of the rows at `offsets`. Zero from channel `SIZE` on."""
    channel = (first + tl.arange(0, BLOCK))[None, :]
    return tl.load(X + offsets[:, None] + channel, valid[:, None] & (channel < SIZE), other=0.0)


@triton.jit
def store_rows(X, offsets, valid, first, SIZE: tl.constexpr, value):
    channel = (first + tl.arange(0, value.shape[1]))[None, :]
    tl.store(X + offsets[:, None] + channel, value, valid[:, None] & (channel < SIZE))


@triton.jit
def unpadded(channel, SIZE: tl.constexpr, PADDED: tl.constexpr, REAL: tl.constexpr):
    """A padded channel's number among the `REAL` ones, and whether it is one of them."""
    real = channel // PADDED * SIZE + channel % PADDED
    return real, (channel % PADDED < SIZE) & (real < REAL)


@triton.jit
def _normal_cdf(x, DTYPE: tl.constexpr):
    if DTYPE.is_fp32():
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        # A fitted sigmoid: it puts GELU within 3e-5, far below half precision, at a third the cost.
        square = tl.minimum(x * x, 50.0)
        root = tl.rsqrt(1 + tl.exp2(x * (-2.301121 + square * (-0.1067757 + square * 0.00101426))))
        cdf = root * root
    return cdf


@triton.jit
def gelu(x, DTYPE: tl.constexpr):
    return x * _normal_cdf(x, DTYPE)


@triton.jit
def gelu_slope(x, DTYPE: tl.constexpr):
    return _normal_cdf(x, DTYPE) + x * 0.3989422804014327 * tl.exp2(x * x * (-0.5 * LOG2E))
