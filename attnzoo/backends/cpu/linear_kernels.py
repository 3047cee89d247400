"""Linear layers on strips of rows that stay in cache, with the steps before and after them."""

import math
from typing import Any, NamedTuple

from .elementary import gelu
from .launch import Kernel
from .product import PANEL, STRIP, multiply
from .simd import (
    LANES,
    add_to,
    function,
    given,
    inline,
    lane_numbers,
    lane_sum,
    load,
    load_first,
    splat,
    store,
    store_first,
    transpose,
    where,
    whole_vectors,
)


class Before(NamedTuple):
    """The settings of what comes before the product."""

    gelu: bool = False
    eps: float = 0.0
    centres: bool = True  # whether the norm subtracts the mean


class Layer(NamedTuple):
    """y = linear(a), where a is x itself, norm(x) or gelu(x). Any tensor may be None."""

    inputs: int
    outputs: int
    before: Before
    gain: Any  # the norm's weight, or None without a norm
    shift: Any
    panels: Any  # the weight, packed: transposed for the forward pass, as it is for the backward
    bias: Any


@Kernel
def pack(task, arguments):
    """Copies PANEL columns of a (depth, columns) matrix, or of its transpose, to dense memory."""
    matrix, depth, columns, transposed, panels, square = arguments[0]
    panel = panels + task * whole_vectors(depth) * PANEL
    for k in range(0, depth, LANES):
        for j in range(0, PANEL, LANES):
            column, target = task * PANEL + j, panel + (k * PANEL + j)
            for i in range(LANES):
                if transposed:
                    count = depth - k if column + i < columns else 0
                    store(
                        square + i * LANES, load_first(matrix + ((column + i) * depth + k), count)
                    )
                else:
                    count = columns - column if k + i < depth else 0
                    store(
                        target + i * PANEL, load_first(matrix + ((k + i) * columns + column), count)
                    )
            if transposed:
                transpose(target, PANEL, square, LANES)


@Kernel
def forward(task, arguments):
    """y = residual + second(first(x)), where a `second` without outputs is left out."""
    first, second, x, residual, y, rows, (hidden, a, sums) = arguments[0]
    start, count = task * STRIP, min(STRIP, rows - task * STRIP)
    x, last = x + start * first.inputs, first
    if second.outputs:
        apply_layer(first, x, hidden, hidden, False, count, a, sums)
        x, last = hidden, second
    place = start * last.outputs
    apply_layer(last, x, y + place, residual + place, given(residual), count, a, sums)


@function
def apply_layer(layer, x, y, residual, add, rows, a, sums):
    """Fills at most STRIP dense rows of `y`. `residual` counts only with `add`."""
    source = (x, layer.inputs, 1)
    if layer.before.gelu or given(layer.gain):
        activate(layer, x, a, rows)
        source = (a, whole_vectors(layer.inputs), 1)
    for column in range(0, layer.outputs, PANEL):
        width = min(PANEL, layer.outputs - column)
        panel = layer.panels + column * whole_vectors(layer.inputs)
        multiply((sums, PANEL), source, (panel, PANEL), (rows, width, layer.inputs), False)
        for c in range(0, width, LANES):
            bias = _optional(layer.bias, column + c, width - c)
            for row in range(rows):
                place, value = (
                    row * layer.outputs + column + c,
                    load(sums + (row * PANEL + c)) + bias,
                )
                if add:
                    value += load_first(residual + place, width - c)
                store_first(y + place, width - c, value)


@function
def activate(layer, x, a, rows):
    """Fills `a`, whose rows are whole vectors."""
    size = layer.inputs
    for row in range(rows):
        source, target = x + row * size, a + row * whole_vectors(size)
        if given(layer.gain):
            mean, factor = _moments(source, size, layer.before.eps)
            origin = mean if layer.before.centres else splat(x, 0)
            for c in range(0, size, LANES):
                normal = (load_first(source + c, size - c) - origin) * factor
                gain, shift = (
                    load_first(layer.gain + c, size - c),
                    _optional(layer.shift, c, size - c),
                )
                store(target + c, normal * gain + shift)
        else:
            for c in range(0, size, LANES):
                value = load_first(source + c, size - c)
                store(target + c, gelu(value)[0] if layer.before.gelu else value)


@inline
def _optional(pointer, place, count):
    return load_first(pointer + place, count) if given(pointer) else splat(pointer, 0)


@inline
def _moments(x, size, eps):
    """A row's mean, and one over its standard deviation."""
    total = squares = splat(x, 0)
    for c in range(0, size, LANES):
        total += load_first(x + c, size - c)
    mean = splat(x, lane_sum(total) * (1 / size))
    for c in range(0, size, LANES):
        centred = where(lane_numbers(x) < size - c, load_first(x + c, size - c) - mean, 0)
        squares += centred * centred
    return mean, 1 / math.sqrt(lane_sum(squares) * (1 / size) + eps)


@Kernel
def backward(task, arguments):
    """Fills `dx`, and adds to the task's `dweight`, `dbias` and `dnorm`."""
    layer, x, dy, rows, tasks, (dx, dweight, dbias, dnorm), (a, da) = arguments[0]
    inputs, outputs, padded = layer.inputs, layer.outputs, whole_vectors(layer.inputs)
    end = rows * (task + 1) // tasks
    for start in range(rows * task // tasks, end, STRIP):
        count = min(STRIP, end - start)
        source, grad = x + start * inputs, dy + start * outputs
        if given(dweight):
            activate(layer, source, a, count)
            target = (dweight + task * outputs * padded, padded)
            multiply(target, (grad, 1, outputs), (a, padded), (outputs, inputs, count), True)
        for c in range(0, outputs, LANES):
            total = splat(dy, 0)
            for row in range(count):
                total += load_first(grad + (row * outputs + c), outputs - c)
            add_to(dbias + (task * whole_vectors(outputs) + c), total)
        for column in range(0, inputs, PANEL):
            panel = (layer.panels + column * whole_vectors(outputs), PANEL)
            shape = (count, min(PANEL, inputs - column), outputs)
            multiply((da + column, padded), (grad, outputs, 1), panel, shape, False)
        for row in range(count):
            place = (start + row) * inputs
            if given(layer.gain):
                _norm_backward(
                    layer, x + place, da + row * padded, dx + place, dnorm + task * 2 * padded
                )
                continue
            for c in range(0, inputs, LANES):
                value = load(da + (row * padded + c))
                if layer.before.gelu:
                    value *= gelu(load_first(x + (place + c), inputs - c))[1]
                store_first(dx + (place + c), inputs - c, value)


@inline
def _norm_backward(layer, x, da, dx, dnorm):
    """One row. `dnorm` holds the gain's gradient, then the shift's."""
    size = layer.inputs
    mean, factor = _moments(x, size, layer.before.eps)
    total = along = splat(x, 0)
    origin = mean if layer.before.centres else splat(x, 0)
    for c in range(0, size, LANES):
        normal, grad = (load_first(x + c, size - c) - origin) * factor, load(da + c)
        add_to(dnorm + c, grad * normal)
        add_to(dnorm + (whole_vectors(size) + c), grad)
        grad *= load_first(layer.gain + c, size - c)
        store(da + c, grad)
        total, along = total + grad, along + grad * normal
    level = splat(x, lane_sum(total) * (layer.before.centres / size))
    slope = splat(x, lane_sum(along) * (1 / size))
    for c in range(0, size, LANES):
        normal = (load_first(x + c, size - c) - mean) * factor
        store_first(dx + c, size - c, (load(da + c) - level - normal * slope) * factor)
