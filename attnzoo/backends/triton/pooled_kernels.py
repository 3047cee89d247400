"""Kernels for average pooling, and for attention to the few keys that it leaves.

`Pooled` is (B, 2, cells, heads, head_dim) in float32: the keys, then the values.
"""

import triton
import triton.language as tl

from .runtime import LOG2E, dot, load_rows, store_rows


@triton.jit
def _cell_span(cell, length, GRID: tl.constexpr):
    """The first position of a cell and its extent, as in `adaptive_avg_pool2d`."""
    first = cell * length // GRID
    return first, tl.cdiv((cell + 1) * length, GRID) - first


@triton.jit(do_not_specialize=["H", "W"])
def pool(
    K, V, Partial, H, W,
    SPACING: tl.constexpr, WIDTH: tl.constexpr, GRID: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each program adds up its share of one cell's mean. `Partial` is (splits, *Pooled.shape)."""
    job, first, split = tl.program_id(0), tl.program_id(1) * BLOCK, tl.program_id(2)
    top, rows = _cell_span(job // GRID % GRID, H, GRID)
    left, columns = _cell_span(job % GRID, W, GRID)
    X = K if job // (GRID * GRID) % 2 == 0 else V
    X += (((job // (2 * GRID * GRID)).to(tl.int64) * H + top) * W + left) * SPACING
    total = tl.zeros([64, BLOCK], tl.float32)
    for start in tl.range(split * 64, rows * columns, tl.num_programs(2) * 64, num_stages=4):
        i = start + tl.arange(0, 64)
        offsets = (i // columns * W + i % columns).to(tl.int64) * SPACING
        total += load_rows(X, offsets, i < rows * columns, first, WIDTH, BLOCK)
    channel = first + tl.arange(0, BLOCK)
    Partial += (split * tl.num_programs(0) + job).to(tl.int64) * WIDTH + channel
    tl.store(Partial, tl.sum(total, 0) / (rows * columns), channel < WIDTH)


@triton.jit
def _share(position, cell, length, GRID: tl.constexpr):
    first, extent = _cell_span(cell, length, GRID)
    return tl.where((position >= first) & (position < first + extent), 1.0 / extent, 0.0)


@triton.jit(do_not_specialize=["H", "W", "tiles"])
def unpool(
    DPooled, DQKV, H, W, tiles,
    WIDTH: tl.constexpr, GRID: tl.constexpr, CELL_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
    ADD: tl.constexpr,
):  # fmt: skip
    """Spreads the pooled gradients over dk and dv, on top of what is there if `ADD`."""
    image, part = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(2)
    pixel, first = tl.program_id(0) % tiles * 64 + tl.arange(0, 64), tl.program_id(1) * BLOCK
    cell = tl.arange(0, CELL_BLOCK)
    shares = _share((pixel // W)[:, None], (cell // GRID)[None, :], H, GRID)
    shares *= _share((pixel % W)[:, None], (cell % GRID)[None, :], W, GRID)
    DPooled += (image * 2 + part) * GRID * GRID * WIDTH
    grad = dot(shares, load_rows(DPooled, cell * WIDTH, cell < GRID * GRID, first, WIDTH, BLOCK))
    offsets = ((image * H * W + pixel) * 3 + 1 + part) * WIDTH
    if ADD:
        grad += load_rows(DQKV, offsets, pixel < H * W, first, WIDTH, BLOCK)
    store_rows(DQKV, offsets, pixel < H * W, first, WIDTH, grad)


@triton.jit
def _pooled_rows(image, head, CELLS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr):
    cell = tl.arange(0, 16 if CELLS <= 16 else 64)
    return ((image.to(tl.int64) * 2 * CELLS + cell) * HEADS + head) * DIM, cell < CELLS


@triton.jit
def load_pooled(
    Pooled, image, head,
    CELLS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    offsets, valid = _pooled_rows(image, head, CELLS, HEADS, DIM)
    keys = load_rows(Pooled, offsets, valid, 0, DIM, BLOCK)
    return keys, load_rows(Pooled + CELLS * HEADS * DIM, offsets, valid, 0, DIM, BLOCK)


@triton.jit
def pooled_weights(q, keys, scale, CELLS: tl.constexpr):
    s = dot(q, tl.trans(keys.to(q.dtype))) * (scale * LOG2E)
    s = tl.where(tl.arange(0, keys.shape[0])[None, :] < CELLS, s, -float("inf"))
    p = tl.exp2(s - tl.max(s, 1)[:, None])
    return p * (1 / tl.sum(p, 1))[:, None]


@triton.jit(do_not_specialize=["pixels", "tiles"])
def pooled_forward(
    Q, Pooled, Out, pixels, tiles, scale, SPACING: tl.constexpr,
    CELLS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    head, job = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    image, pixel = (job // tiles).to(tl.int64), job % tiles * 64 + tl.arange(0, 64)
    row, valid = image * pixels + pixel, pixel < pixels
    q = load_rows(Q + head * DIM, row * SPACING, valid, 0, DIM, BLOCK)
    keys, values = load_pooled(Pooled, image, head, CELLS, HEADS, DIM, BLOCK)
    out = dot(pooled_weights(q, keys, scale, CELLS).to(q.dtype), values.to(q.dtype))
    store_rows(Out + head * DIM, row * (HEADS * DIM), valid, 0, DIM, out)


@triton.jit(do_not_specialize=["pixels"])
def pooled_backward(
    Q, Pooled, Local, Alpha, DOut, DQKV, Partial, DAlpha, pixels, scale, SPACING: tl.constexpr,
    CELLS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Writes dq, or with TEA's `Local` branch adds to it, and each split's share of the rest."""
    head, image = tl.program_id(0) % HEADS, (tl.program_id(0) // HEADS).to(tl.int64)
    split, splits = tl.program_id(1), tl.num_programs(1)
    keys, values = load_pooled(Pooled, image, head, CELLS, HEADS, DIM, BLOCK)
    keys, values = keys.to(Q.dtype.element_ty), values.to(Q.dtype.element_ty)
    gain = 1.0 if Local is None else tl.load(Alpha + 1).to(tl.float32)
    dkeys, dvalues = tl.zeros(keys.shape, tl.float32), tl.zeros(keys.shape, tl.float32)
    local_total, pooled_total = tl.zeros([64], tl.float32), tl.zeros([64], tl.float32)
    for start in range(split * 64, pixels, splits * 64):
        pixel = start + tl.arange(0, 64)
        row, valid = image * pixels + pixel, pixel < pixels
        dense, packed = (row * HEADS + head) * DIM, (row * 3 * HEADS + head) * DIM
        q = load_rows(Q + head * DIM, row * SPACING, valid, 0, DIM, BLOCK)
        dout = load_rows(DOut, dense, valid, 0, DIM, BLOCK)
        p, dp = pooled_weights(q, keys, scale, CELLS), dot(dout, tl.trans(values))
        delta = tl.sum(p * dp, 1)
        ds = (p * (dp - delta[:, None])).to(q.dtype)
        dq = dot(ds, keys) * (gain * scale)
        dkeys = dot(tl.trans(ds), q, dkeys)
        dvalues = dot(tl.trans(p.to(q.dtype)), dout, dvalues)
        if Local is not None:
            dq += load_rows(DQKV, packed, valid, 0, DIM, BLOCK)
            local = load_rows(Local, dense, valid, 0, DIM, BLOCK)
            local_total += tl.sum(local.to(tl.float32) * dout, 1)
            pooled_total += delta
        store_rows(DQKV, packed, valid, 0, DIM, dq)
    images = tl.num_programs(0) // HEADS
    offsets, valid = _pooled_rows(split * images + image, head, CELLS, HEADS, DIM)
    store_rows(Partial, offsets, valid, 0, DIM, dkeys * (gain * scale))
    store_rows(Partial + CELLS * HEADS * DIM, offsets, valid, 0, DIM, dvalues * gain)
    if Local is not None:
        DAlpha += (tl.program_id(0) * splits + split) * 2
        tl.store(DAlpha, tl.sum(local_total))
        tl.store(DAlpha + 1, tl.sum(pooled_total))
