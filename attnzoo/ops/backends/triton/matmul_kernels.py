"""Matrix products over rows of pixels, with the norm, activation and residual around them.

These products are narrow, so memory bounds them, and each step fused in is a pass saved. Triton's
blocks are powers of two, so a width such as 192 is held as a tuple of three blocks of 64.
"""

import triton
import triton.language as tl

from .runtime import dot, gelu, gelu_slope, load_rows, store_rows


@triton.jit
def _zeros(PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    blocks = ()
    for _ in tl.static_range(PARTS):
        blocks += (tl.zeros([ROWS, COLUMNS], tl.float32),)
    return blocks


@triton.jit
def _load_block(
    X, row, column, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = row + tl.arange(0, ROWS)
    return load_rows(X, rows * WIDTH, rows < HEIGHT, column, WIDTH, COLUMNS)


@triton.jit
def _load_bias(Bias, first, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    column = first + tl.arange(0, BLOCK)[None, :]
    return tl.load(Bias + column, column < SIZE, other=0.0)


@triton.jit
def _statistics(sums, squares, eps, DIM: tl.constexpr):
    """The mean and the reciprocal standard deviation."""
    mean = sums / DIM
    return mean, tl.rsqrt(tl.maximum(squares / DIM - mean * mean, 0.0) + eps)


@triton.jit(do_not_specialize=["pixels"])
def linear_forward(
    X, Matrix, Bias, Residual, Y, Statistics, pixels, eps,
    IN: tl.constexpr, OUT: tl.constexpr, NORM_DIM: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """Y = X·Matrixᵀ + Bias + Residual. With a `NORM_DIM`, each row is divided by its deviation."""
    TILES: tl.constexpr = -(-OUT // (T.parts * T.columns))
    start, lane = (tl.program_id(0) // TILES).to(tl.int64) * T.rows, tl.arange(0, T.rows)
    left, valid = tl.program_id(0) % TILES * (T.parts * T.columns), lane < pixels - start
    totals = _zeros(T.parts, T.rows, T.columns)
    sums, squares = tl.zeros([T.rows], tl.float32), tl.zeros([T.rows], tl.float32)
    for k in range(0, IN, T.depth):
        x = load_rows(X + start * IN, lane * IN, valid, k, IN, T.depth).to(Matrix.dtype.element_ty)
        updated = ()
        for i in tl.static_range(T.parts):
            weight = _load_block(Matrix, left + i * T.columns, k, OUT, IN, T.columns, T.depth)
            updated += (dot(x, tl.trans(weight), totals[i]),)
        totals = updated
        if NORM_DIM > 0:
            wide = x.to(tl.float32)
            sums += tl.sum(wide, 1)
            squares += tl.sum(wide * wide, 1)
    if NORM_DIM > 0:
        mean, rstd = _statistics(sums, squares, eps, NORM_DIM)
        if Statistics is not None:
            tl.store(Statistics + (start + lane) * 2, mean, valid & (left == 0))
            tl.store(Statistics + (start + lane) * 2 + 1, rstd, valid & (left == 0))
    for i in tl.static_range(T.parts):
        first, y = left + i * T.columns, totals[i]
        if NORM_DIM > 0:
            y *= rstd[:, None]
        y += _load_bias(Bias, first, OUT, T.columns)
        if Residual is not None:
            y += load_rows(Residual + start * OUT, lane * OUT, valid, first, OUT, T.columns)
        store_rows(Y + start * OUT, lane * OUT, valid, first, OUT, y)


@triton.jit(do_not_specialize=["pixels"])
def mlp_forward(
    X, First, FirstBias, Second, SecondBias, Y, Statistics, Before, After, pixels, eps,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, DIM: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """The hidden layer stays in registers, unless training wants it `Before` and `After` GELU."""
    DTYPE: tl.constexpr = X.dtype.element_ty
    start, lane = tl.program_id(0).to(tl.int64) * T.rows, tl.arange(0, T.rows)
    valid = lane < pixels - start
    inputs, totals = (), ()
    sums = tl.zeros([T.rows, T.columns], tl.float32)
    squares = tl.zeros([T.rows, T.columns], tl.float32)
    for i in tl.static_range(T.parts):
        x = load_rows(X + start * WIDTH, lane * WIDTH, valid, i * T.columns, WIDTH, T.columns)
        wide = x.to(tl.float32)
        sums += wide
        squares += wide * wide
        inputs += (x,)
        totals += (wide + _load_bias(SecondBias, i * T.columns, WIDTH, T.columns),)
    mean, rstd = _statistics(tl.sum(sums, 1), tl.sum(squares, 1), eps, DIM)
    if Statistics is not None:
        tl.store(Statistics + (start + lane) * 2, mean, valid)
        tl.store(Statistics + (start + lane) * 2 + 1, rstd, valid)

    for k in range(0, HIDDEN, T.depth):
        hidden = tl.zeros([T.rows, T.depth], tl.float32)
        for i in tl.static_range(T.parts):
            weight = _load_block(First, k, i * T.columns, HIDDEN, WIDTH, T.depth, T.columns)
            hidden = dot(inputs[i], tl.trans(weight), hidden)
        hidden = hidden * rstd[:, None] + _load_bias(FirstBias, k, HIDDEN, T.depth)
        active = gelu(hidden, DTYPE).to(DTYPE)
        if Before is not None:
            store_rows(Before + start * HIDDEN, lane * HIDDEN, valid, k, HIDDEN, hidden)
            store_rows(After + start * HIDDEN, lane * HIDDEN, valid, k, HIDDEN, active)
        updated = ()
        for i in tl.static_range(T.parts):
            weight = _load_block(Second, i * T.columns, k, WIDTH, HIDDEN, T.columns, T.depth)
            updated += (dot(active, tl.trans(weight), totals[i]),)
        totals = updated
    for i in tl.static_range(T.parts):
        store_rows(Y + start * WIDTH, lane * WIDTH, valid, i * T.columns, WIDTH, totals[i])


@triton.jit(do_not_specialize=["pixels"])
def input_gradient(
    DY, Matrix, Before, X, Statistics, DResidual, DX, Normalised, pixels,
    IN: tl.constexpr, OUT: tl.constexpr, NORM_DIM: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """DX = DY·Matrix + DResidual, through the GELU of `Before` or the norm of `X` if given.

    A norm needs whole rows in one tile. Its result is written too, for the weights' gradient.
    """
    TILES: tl.constexpr = -(-IN // (T.parts * T.columns))
    start, lane = (tl.program_id(0) // TILES).to(tl.int64) * T.rows, tl.arange(0, T.rows)
    left, valid = tl.program_id(0) % TILES * (T.parts * T.columns), lane < pixels - start
    totals = _zeros(T.parts, T.rows, T.columns)
    for k in range(0, OUT, T.depth):
        dy = load_rows(DY + start * OUT, lane * OUT, valid, k, OUT, T.depth)
        updated = ()
        for i in tl.static_range(T.parts):
            weight = _load_block(Matrix, k, left + i * T.columns, OUT, IN, T.depth, T.columns)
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
            unit = tl.where(real, (x - mean) * rstd, 0.0).to(x.dtype)
            store_rows(Normalised + base, offsets, valid, i * T.columns, IN, unit)
            along += tl.sum(totals[i] * unit, 1)
            units += (unit,)
    for i in tl.static_range(T.parts):
        first, dx = left + i * T.columns, totals[i]
        if NORM_DIM > 0:
            dx = (dx - units[i] * (along / NORM_DIM)[:, None]) * rstd
        if Before is not None:
            before = load_rows(Before + base, offsets, valid, first, IN, T.columns)
            dx *= gelu_slope(before.to(tl.float32), before.dtype)
        if DResidual is not None:
            dx += load_rows(DResidual + base, offsets, valid, first, IN, T.columns)
        store_rows(DX + base, offsets, valid, first, IN, dx)


@triton.jit(do_not_specialize=["pixels"])
def weight_gradient(
    DY, X, Products, Sums, pixels, IN: tl.constexpr, OUT: tl.constexpr, T: tl.constexpr
):
    """One split's share of DYᵀ·X, and of the sum of DY over the pixels."""
    top, left = tl.program_id(0) * T.rows, tl.program_id(1) * (T.parts * T.columns)
    split, lane = tl.program_id(2), tl.arange(0, T.depth)
    totals = _zeros(T.parts, T.rows, T.columns)
    sums, ones = tl.zeros([T.rows, 16], tl.float32), tl.full([T.depth, 16], 1, tl.float32)
    for k in range(split * T.depth, pixels, tl.num_programs(2) * T.depth):
        start, valid = tl.cast(k, tl.int64), lane < pixels - k
        dy = tl.trans(load_rows(DY + start * OUT, lane * OUT, valid, top, OUT, T.rows))
        updated = ()
        for i in tl.static_range(T.parts):
            first = left + i * T.columns
            x = load_rows(X + start * IN, lane * IN, valid, first, IN, T.columns)
            updated += (dot(dy, x.to(dy.dtype), totals[i]),)
        totals = updated
        sums = dot(dy, ones.to(dy.dtype), sums)
    row = top + tl.arange(0, T.rows)
    line = split * OUT + row
    for i in tl.static_range(T.parts):
        store_rows(Products, line * IN, row < OUT, left + i * T.columns, IN, totals[i])
    tl.store(Sums + line, tl.sum(sums, 1) / 16, (row < OUT) & (left == 0))
