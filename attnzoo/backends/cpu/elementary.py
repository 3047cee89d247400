"""The exponential and the exact GELU of a vector, to float32's precision."""

import math

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .simd import FUSE, INT32, LANES, call_llvm, inline, where

# 2^x on [-½, ½], highest power first, fitted by least squares to within float32's rounding.
_EXP2 = (0.00015370705, 0.0013399848, 0.0096183733, 0.05550329, 0.24022648, 0.69314721, 1.0)


@intrinsic
def exp(_, vector):
    """e^x for x up to 88. In float32, what would be subnormal is zero."""

    def emit(context, builder, signature, args):
        kind = args[0].type
        if vector.dtype == types.float64:
            return call_llvm(builder, f"exp.v{LANES}f64", kind, args)

        def constant(value):
            return ir.Constant(kind, [value] * LANES)

        x = builder.fmul(args[0], constant(math.log2(math.e)))
        # Adding this rounds x, and leaves the exponent of 2^x in the lowest bits.
        magic = constant(1.5 * 2**23 + 127)
        rounded = builder.fadd(x, magic)
        fraction, result = builder.fsub(x, builder.fsub(rounded, magic)), constant(_EXP2[0])
        for term in _EXP2[1:]:
            result = builder.fadd(
                builder.fmul(result, fraction, flags=FUSE), constant(term), flags=FUSE
            )
        bits = builder.bitcast(rounded, ir.VectorType(INT32, LANES))
        power = builder.bitcast(builder.shl(bits, ir.Constant(bits.type, [23] * LANES)), kind)
        tiny = builder.fcmp_ordered("<", x, constant(-125.0))
        return builder.select(tiny, constant(0.0), builder.fmul(result, power))

    return vector(vector), emit


@inline
def gelu(x):
    """gelu(x) and its slope. The normal distribution's tail is Abramowitz and Stegun's 26.2.17."""
    density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    t = 1 / (1 + 0.2316419 * where(x < 0, 0 - x, x))
    series = 1.781477937 + t * (-1.821255978 + t * 1.330274429)
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * series))
    below = where(x < 0, tail, 1 - tail)
    return x * below, below + x * density
