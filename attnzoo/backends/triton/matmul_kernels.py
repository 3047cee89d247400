"""Matrix products over rows of pixels, with the norm, activation and residual around them.

These products are narrow, so memory bounds them, and each step fused in is a pass saved.
"""

import triton
import triton.language as tl

from .runtime import dot, gelu, gelu_slope, load_block, load_rows, store_rows, zeros


@triton.jit
def accumulate(totals, x, Matrix, left, k, OUT: tl.constexpr, IN: tl.constexpr):
    """Adds x·Matrixᵀ to `totals`, for the outputs from `left` on and the inputs from `k` on."""
    COLUMNS: tl.constexpr = totals[0].shape[1]
    updated = ()
    for i in tl.static_range(len(totals)):
        weight = load_block(Matrix, left + i * COLUMNS, k, OUT, IN, COLUMNS, x.shape[1])
        updated += (dot(x, tl.trans(weight), totals[i]),)
    return updated


@triton.jit
def _load_bias(Bias, first, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    column = first + tl.arange(0, BLOCK)[None, :]
    return tl.load(Bias + column, column < SIZE, other=0.0)


@triton.jit
def _load_normalisable(
    X, Statistics, start, valid, eps, WIDTH: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr
):
    """Whole rows, as blocks, and their reciprocal deviations. `Statistics` keeps mean and that."""
    ROWS: tl.constexpr = valid.shape[0]
    lane, blocks = tl.arange(0, ROWS), ()
    sums, squares = zeros(2, ROWS, BLOCK)
    for first in tl.static_range(0, WIDTH, BLOCK):
        x = load_rows(X + start * WIDTH, lane * WIDTH, valid, first, WIDTH, BLOCK)
        sums += x
        squares += x.to(tl.float32) * x
        blocks += (x,)
    mean = tl.sum(sums, 1) / DIM
    rstd = tl.rsqrt(tl.maximum(tl.sum(squares, 1) / DIM - mean * mean, 0.0) + eps)
    if Statistics is not None:
        tl.store(Statistics + (start + lane) * 2, mean, valid & (tl.program_id(1) == 0))
        tl.store(Statistics + (start + lane) * 2 + 1, rstd, valid & (tl.program_id(1) == 0))
    return blocks, rstd[:, None]


@triton.jit(do_not_specialize=["pixels"])
def norm_linear_forward(
    X, Matrix, Bias, Y, Statistics, pixels, eps,
    IN: tl.constexpr, OUT: tl.constexpr, DIM: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """A program keeps its slice of the matrix in shared memory, and streams rows past it."""
    BLOCKS: tl.constexpr = -(-IN // T.depth)
    left, lane = tl.program_id(1) * (T.parts * T.columns), tl.arange(0, T.rows)
    weights, biases = (), ()
    for j in tl.static_range(T.parts):
        biases += (_load_bias(Bias, left + j * T.columns, OUT, T.columns),)
        for k in tl.static_range(0, IN, T.depth):
            weights += (load_block(Matrix, left + j * T.columns, k, OUT, IN, T.columns, T.depth),)
    for row in range(tl.program_id(0) * T.rows, pixels, tl.num_programs(0) * T.rows):
        start, valid = tl.cast(row, tl.int64), lane < pixels - row
        inputs, rstd = _load_normalisable(X, Statistics, start, valid, eps, IN, DIM, T.depth)
        for j in tl.static_range(T.parts):
            y = tl.zeros([T.rows, T.columns], tl.float32)
            for i in tl.static_range(BLOCKS):
                y = dot(inputs[i], tl.trans(weights[j * BLOCKS + i]), y)
            y = y * rstd + biases[j]
            store_rows(Y + start * OUT, lane * OUT, valid, left + j * T.columns, OUT, y)


@triton.jit(do_not_specialize=["pixels"])
def linear_forward(
    X, Matrix, Bias, Residual, Y, pixels, IN: tl.constexpr, OUT: tl.constexpr, T: tl.constexpr
):
    """Y = X·Matrixᵀ + Bias + Residual"""
    TILES: tl.constexpr = -(-OUT // (T.parts * T.columns))
    start, lane = (tl.program_id(0) // TILES).to(tl.int64) * T.rows, tl.arange(0, T.rows)
    left, valid = tl.program_id(0) % TILES * (T.parts * T.columns), lane < pixels - start
    totals = zeros(T.parts, T.rows, T.columns)
    for k in range(0, IN, T.depth):
        x = load_rows(X + start * IN, lane * IN, valid, k, IN, T.depth)
        totals = accumulate(totals, x, Matrix, left, k, OUT, IN)
    results = ()  # all loads come before the first store, so that they overlap
    for i in tl.static_range(T.parts):
        first = left + i * T.columns
        y = totals[i] + _load_bias(Bias, first, OUT, T.columns)
        if Residual is not None:
            y += load_rows(Residual + start * OUT, lane * OUT, valid, first, OUT, T.columns)
        results += (y,)
    for i in tl.static_range(T.parts):
        store_rows(Y + start * OUT, lane * OUT, valid, left + i * T.columns, OUT, results[i])


@triton.jit(do_not_specialize=["pixels"])
def mlp_forward(
    X, First, FirstBias, Second, SecondBias, Y, Statistics, Slope, Hidden, pixels, eps,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, DIM: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """The hidden layer stays in registers, unless training wants it and GELU's `Slope`."""
    DTYPE: tl.constexpr = X.dtype.element_ty
    start, lane = tl.program_id(0).to(tl.int64) * T.rows, tl.arange(0, T.rows)
    valid = lane < pixels - start
    inputs, rstd = _load_normalisable(X, Statistics, start, valid, eps, WIDTH, DIM, T.columns)
    totals = ()
    for i in tl.static_range(T.parts):
        totals += (inputs[i] + _load_bias(SecondBias, i * T.columns, WIDTH, T.columns),)
    for k in range(0, HIDDEN, T.depth):
        hidden = tl.zeros([T.rows, T.depth], tl.float32)
        for i in tl.static_range(T.parts):
            weight = load_block(First, k, i * T.columns, HIDDEN, WIDTH, T.depth, T.columns)
            hidden = dot(inputs[i], tl.trans(weight), hidden)
        hidden = hidden * rstd + _load_bias(FirstBias, k, HIDDEN, T.depth)
        active = gelu(hidden, DTYPE).to(DTYPE)
        if Slope is not None:
            slope = gelu_slope(hidden, DTYPE)
            store_rows(Slope + start * HIDDEN, lane * HIDDEN, valid, k, HIDDEN, slope)
            store_rows(Hidden + start * HIDDEN, lane * HIDDEN, valid, k, HIDDEN, active)
        totals = accumulate(totals, active, Second, 0, k, WIDTH, HIDDEN)
    for i in tl.static_range(T.parts):
        store_rows(Y + start * WIDTH, lane * WIDTH, valid, i * T.columns, WIDTH, totals[i])


@triton.jit(do_not_specialize=["pixels"])
def input_gradient(
    DY, Matrix, Slope, X, Statistics, DResidual, DX, Normalised, pixels,
    IN: tl.constexpr, OUT: tl.constexpr, NORM_DIM: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """DX = DY·Matrix + DResidual, through an activation's `Slope` or the norm of `X` if given.

    A norm needs whole rows in one tile. Its result is written too, for the weights' gradient.
    """
    TILES: tl.constexpr = -(-IN // (T.parts * T.columns))
    start, lane = (tl.program_id(0) // TILES).to(tl.int64) * T.rows, tl.arange(0, T.rows)
    left, valid = tl.program_id(0) % TILES * (T.parts * T.columns), lane < pixels - start
    totals = zeros(T.parts, T.rows, T.columns)
    for k in range(0, OUT, T.depth):
        dy = load_rows(DY + start * OUT, lane * OUT, valid, k, OUT, T.depth)
        updated = ()
        for i in tl.static_range(T.parts):
            weight = load_block(Matrix, k, left + i * T.columns, OUT, IN, T.depth, T.columns)
            updated += (dot(dy, weight, totals[i]),)
        totals = updated

    base, offsets = start * IN, lane * IN
    if NORM_DIM > 0:
        mean = tl.load(Statistics + (start + lane) * 2, valid, other=0.0)[:, None]
        rstd = tl.load(Statistics + (start + lane) * 2 + 1, valid, other=0.0)[:, None]
        along, units = tl.zeros([T.rows], tl.float32), ()
        for i in tl.static_range(T.parts):
            x = load_rows(X + base, offsets, valid, i * T.columns, IN, T.columns)
            real = i * T.columns + tl.arange(0, T.columns)[None, :] < NORM_DIM
            units += (tl.where(real, (x - mean) * rstd, 0.0).to(x.dtype),)
            along += tl.sum(totals[i] * units[i], 1)
        along = along[:, None] / NORM_DIM
    results = ()
    for i in tl.static_range(T.parts):
        first, dx = left + i * T.columns, totals[i]
        if NORM_DIM > 0:
            dx = (dx - units[i] * along) * rstd
        if Slope is not None:
            dx *= load_rows(Slope + base, offsets, valid, first, IN, T.columns)
        if DResidual is not None:
            dx += load_rows(DResidual + base, offsets, valid, first, IN, T.columns)
        results += (dx,)
    for i in tl.static_range(T.parts):
        store_rows(DX + base, offsets, valid, left + i * T.columns, IN, results[i])
        if NORM_DIM > 0:
            store_rows(Normalised + base, offsets, valid, i * T.columns, IN, units[i])


@triton.jit(do_not_specialize=["pixels"])
def weight_gradient(
    DY, X, Products, Sums, pixels, IN: tl.constexpr, OUT: tl.constexpr, T: tl.constexpr
):
    """One split's share of DYᵀ·X, and of the sum of DY over the pixels."""
    top, left = tl.program_id(0) * T.rows, tl.program_id(1) * (T.parts * T.columns)
    split, lane = tl.program_id(2), tl.arange(0, T.depth)
    totals = zeros(T.parts, T.rows, T.columns)
    sums, ones = tl.zeros([T.rows, 16], tl.float32), tl.full([T.depth, 16], 1, tl.float32)
    for k in range(split * T.depth, pixels, tl.num_programs(2) * T.depth):
        start, valid = tl.cast(k, tl.int64), lane < pixels - k
        dy = tl.trans(load_rows(DY + start * OUT, lane * OUT, valid, top, OUT, T.rows))
        updated = ()
        for i in tl.static_range(T.parts):
            first = left + i * T.columns
            x = load_rows(X + start * IN, lane * IN, valid, first, IN, T.columns)
            updated += (dot(dy, x, totals[i]),)
        totals = updated
        sums = dot(dy, ones.to(dy.dtype), sums)
    row = top + tl.arange(0, T.rows)
    line = split * OUT + row
    for i in tl.static_range(T.parts):
        store_rows(Products, line * IN, row < OUT, left + i * T.columns, IN, totals[i])
    tl.store(Sums + line, tl.sum(sums, 1) / 16, (row < OUT) & (left == 0))
