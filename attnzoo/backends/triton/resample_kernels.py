"""TEAFormer's offsets and bilinear resampling, for keys and values in one launch each.

The depthwise convolution and the sum over channels together are one small matrix product for each
pixel, giving a *tap* for each axis and kernel position, and then a stencil over those scalars.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .runtime import (
    Constants,
    block_size,
    dot,
    load_rows,
    store_rows,
    unpadded,
)


@dataclass(frozen=True)
class ResamplePlan(Constants):
    dim: int
    head_dim: int
    padded_head: int
    width: int
    spacing: int
    kernel: int
    radius: int

    @property
    def area(self) -> int:
        return self.kernel**2

    @property
    def taps(self) -> int:
        """Columns for the taps of one axis."""
        return block_size(self.area)

    @property
    def chunk(self) -> int:
        return min(block_size(self.width), 64)

    @property
    def reach(self) -> int:
        """The side of a block that holds every pixel able to read from one 8×8 tile."""
        return block_size(10 + 2 * self.radius)


@triton.jit
def _tap_layout(first, P: tl.constexpr):
    """For (channels, y taps then x taps): the place in the weights, whether it counts, its gain."""
    channel, real = unpadded(first + tl.arange(0, P.chunk), P.head_dim, P.padded_head, P.dim)
    column = tl.arange(0, 2 * P.taps)[None, :]
    second = (channel >= P.dim // 2)[:, None]
    counts = real[:, None] & (column % P.taps < P.area) & (second == (column >= P.taps))
    gain = tl.rsqrt(tl.where(second, P.dim - P.dim // 2, P.dim // 2).to(tl.float32))
    return channel[:, None] * P.area + column % P.taps, counts, gain


@triton.jit
def _tap_weights(Weight, first, P: tl.constexpr):
    entry, counts, gain = _tap_layout(first, P)
    return tl.load(Weight + entry, counts, other=0.0) * gain


@triton.jit(do_not_specialize=["pixels"])
def predict_taps(K, V, KWeight, VWeight, Taps, pixels, P: tl.constexpr, BLOCK: tl.constexpr):
    """`Taps` is (2, 2, kernel², pixels): for k and v, for y and x."""
    part = tl.program_id(1)
    X, Weight = K if part == 0 else V, KWeight if part == 0 else VWeight
    start, lane = tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    valid = lane < pixels - start
    taps = tl.zeros([BLOCK, 2 * P.taps], tl.float32)
    for first in range(0, P.width, P.chunk):
        x = load_rows(X + start * P.spacing, lane * P.spacing, valid, first, P.width, P.chunk)
        entry, counts, _ = _tap_layout(first, P)
        taps = dot(x, tl.load(Weight + entry, counts, other=0.0).to(x.dtype), taps)
    # The gain comes last, in float32, so that the weights are rounded as any layer's are.
    column = tl.arange(0, 2 * P.taps)[None, :]
    channels = tl.where(column < P.taps, P.dim // 2, P.dim - P.dim // 2)
    taps *= tl.rsqrt(tl.maximum(channels, 1).to(tl.float32))
    plane = ((part * 2 + column // P.taps) * P.area + column % P.taps).to(tl.int64)
    inside = valid[:, None] & (column % P.taps < P.area)
    tl.store(Taps + plane * pixels + start + lane[:, None], taps, inside)


@triton.jit
def _neighbours(y, x, tap, sign, H, W, P: tl.constexpr):
    """How many pixels away each kernel position is, and whether it lies on the map."""
    dy, dx = (tap // P.kernel - P.kernel // 2) * sign, (tap % P.kernel - P.kernel // 2) * sign
    return dy * W + dx, (tap < P.area) & (y + dy >= 0) & (y + dy < H) & (x + dx >= 0) & (x + dx < W)


@triton.jit
def _bounded_offset(Taps, away, inside, P: tl.constexpr):
    raw = tl.sum(tl.load(Taps + away, inside, other=0.0), 1) / P.radius
    # tanh, by its series near zero, where the closed form loses its digits.
    series = raw * (1 + raw * raw * (raw * raw * (2 / 15) - 1 / 3))
    return P.radius * tl.where(tl.abs(raw) < 0.1, series, 2 * tl.sigmoid(2 * raw) - 1)


@triton.jit
def _corners(position, offset, length):
    """The steps to the two pixels on either side of position + offset, and the second's weight."""
    whole = tl.floor(offset)
    step = whole.to(tl.int32)
    low, high = -position, length - 1 - position
    before, after = tl.minimum(tl.maximum(step, low), high), tl.maximum(step + 1, low)
    return before, tl.minimum(after, high), (offset - whole)[:, None]


@triton.jit(do_not_specialize=["H", "W", "pixels"])
def sample(
    K, V, Taps, Offsets, KOut, VOut, DRaw, H, W, pixels,
    P: tl.constexpr, BLOCK: tl.constexpr, GRADIENT_SPACING: tl.constexpr,
):  # fmt: skip
    """Writes `Offsets` (2, 2, pixels) and the outputs. Given `DRaw`, it reads those instead, the
    outputs as gradients, and writes the gradient of the offsets before their bound."""
    part = tl.program_id(1)
    X, Out = K if part == 0 else V, KOut if part == 0 else VOut
    start, lane = tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    pixel, count = tl.program_id(0) * BLOCK + lane, pixels.to(tl.int64)
    y, x, valid = pixel // W % H, pixel % W, pixel < pixels
    Offsets += part * 2 * count + pixel
    if DRaw is None:
        tap = tl.arange(0, P.taps)[None, :]
        away, inside = _neighbours(y[:, None], x[:, None], tap, 1, H, W, P)
        Taps += (part * 2 * P.area + tap) * count + pixel[:, None]
        dy = _bounded_offset(Taps, away, inside & valid[:, None], P)
        dx = _bounded_offset(Taps + P.area * count, away, inside & valid[:, None], P)
        tl.store(Offsets, dy, valid)
        tl.store(Offsets + count, dx, valid)
    else:
        dy, dx = tl.load(Offsets, valid, other=0.0), tl.load(Offsets + count, valid, other=0.0)
    up, down, fy = _corners(y, dy, H)
    left, right, fx = _corners(x, dx, W)
    up, down, X = lane + up * W, lane + down * W, X + start * P.spacing

    y_slope, x_slope = (
        tl.zeros([BLOCK, P.chunk], tl.float32),
        tl.zeros([BLOCK, P.chunk], tl.float32),
    )
    for first in tl.static_range(0, P.width, P.chunk):
        a = load_rows(X, (up + left) * P.spacing, valid, first, P.width, P.chunk).to(tl.float32)
        b = load_rows(X, (up + right) * P.spacing, valid, first, P.width, P.chunk) - a
        c = load_rows(X, (down + left) * P.spacing, valid, first, P.width, P.chunk).to(tl.float32)
        d = load_rows(X, (down + right) * P.spacing, valid, first, P.width, P.chunk) - c
        upper = a + b * fx
        rise = c + d * fx - upper
        if DRaw is None:
            sampled = upper + rise * fy
            store_rows(Out + start * P.width, lane * P.width, valid, first, P.width, sampled)
        else:
            rows = lane * GRADIENT_SPACING
            dout = load_rows(Out + start * GRADIENT_SPACING, rows, valid, first, P.width, P.chunk)
            y_slope += dout * rise
            x_slope += dout * (b + (d - b) * fy)
    if DRaw is not None:
        DRaw += part * 2 * count + pixel
        square: tl.constexpr = P.radius * P.radius
        tl.store(DRaw, tl.sum(y_slope, 1) * (1 - dy * dy / square), valid)
        tl.store(DRaw + count, tl.sum(x_slope, 1) * (1 - dx * dx / square), valid)


@triton.jit
def _targets(Offsets, count, y, x, valid, top, left, H, W):
    """Where pixels (y, x) read from. All coordinates count from the tile at (top, left)."""
    Offsets += (top + y) * W + left + x
    dy, dx = tl.load(Offsets, valid, other=0.0), tl.load(Offsets + count, valid, other=0.0)
    at_y = tl.minimum(tl.maximum(y + dy, -top), H - 1 - top)
    return at_y, tl.minimum(tl.maximum(x + dx, -left), W - 1 - left)


@triton.jit(do_not_specialize=["H", "W", "pixels", "rows", "columns"])
def source_gradient(
    K, V, KWeight, VWeight, Offsets, DRaw, DKOut, DVOut, DKV, Partial, H, W, pixels, rows, columns,
    P: tl.constexpr, GRADIENT_SPACING: tl.constexpr,
):  # fmt: skip
    """An 8×8 tile gathers from the pixels that read it, as a matrix product and without atomics."""
    job, first, part = tl.program_id(0), tl.program_id(1) * P.chunk, tl.program_id(2)
    X, Weight = K if part == 0 else V, KWeight if part == 0 else VWeight
    DOut = DKOut if part == 0 else DVOut
    top, left, count = job // columns % rows * 8, job % columns * 8, pixels.to(tl.int64)
    origin = (job // (rows * columns)).to(tl.int64) * H * W
    corner = origin + top * W + left
    Offsets += part * 2 * count + origin

    # Offsets are mostly far below their bound, so first find the box that the readers lie in.
    near = tl.arange(0, P.reach) - (P.reach - 8) // 2
    y, x = near[:, None], near[None, :]
    valid = (y >= -top) & (y < H - top) & (x >= -left) & (x < W - left)
    at_y, at_x = _targets(Offsets, count, y, x, valid, top, left, H, W)
    reads = valid & (at_y > -1) & (at_y < 8) & (at_x > -1) & (at_x < 8)
    halo = tl.max(tl.where(reads, tl.maximum(tl.maximum(-y, y - 7), tl.maximum(-x, x - 7)), 0))
    side = 8 + 2 * halo

    lane = tl.arange(0, 64)
    row, column = (lane // 8)[:, None], (lane % 8)[:, None]
    grad = tl.zeros([64, P.chunk], tl.float32)
    for start in range(0, side * side, 64):
        ry, rx = (start + lane) // side - halo, (start + lane) % side - halo
        reader = (ry >= -top) & (ry < tl.minimum(H - top, 8 + halo))
        reader &= (rx >= -left) & (rx < W - left)
        to_y, to_x = _targets(Offsets, count, ry, rx, reader, top, left, H, W)
        share = tl.maximum(1 - tl.abs(to_y[None, :] - row), 0.0)
        share *= tl.maximum(1 - tl.abs(to_x[None, :] - column), 0.0)
        offsets = (ry * W + rx) * GRADIENT_SPACING
        dout = load_rows(DOut + corner * GRADIENT_SPACING, offsets, reader, first, P.width, P.chunk)
        grad = dot(share.to(dout.dtype), dout, grad)

    own, mine = lane // 8 * W + lane % 8, (lane // 8 < H - top) & (lane % 8 < W - left)
    tap = tl.arange(0, 2 * P.taps)[None, :]
    away, inside = _neighbours(top + row, left + column, tap % P.taps, -1, H, W, P)
    DRaw += (part * 2 + tap // P.taps) * count + corner + own[:, None] + away
    dtaps = tl.load(DRaw, inside & mine[:, None], other=0.0).to(X.dtype.element_ty)
    grad = dot(dtaps, tl.trans(_tap_weights(Weight, first, P).to(dtaps.dtype)), grad)
    store_rows(DKV + (corner * 2 + part) * P.width, own * 2 * P.width, mine, first, P.width, grad)
    inputs = load_rows(X + corner * P.spacing, own * P.spacing, mine, first, P.width, P.chunk)
    entry, counts, gain = _tap_layout(first, P)
    Partial += (job.to(tl.int64) * 2 + part) * (P.dim * P.area)
    tl.store(Partial + entry, dot(tl.trans(inputs), dtaps) * gain, counts)
