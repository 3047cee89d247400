"""Finds the largest logits of LANES queries at once: a key has a vector, and a query a lane."""

import math

from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from .simd import LANES, any_lane, call_llvm, function, inline, load, splat, vector_at, where

WORD = 64  # keys whose bits share an integer
COARSE_STEPS = 5  # by which the range of ordinary logits narrows to a few keys


@function
def cutoff(logits, count, keys, low, high):
    """Each lane's `keys`-th largest, by bisection. Reads on to a multiple of four vectors.

    `low` and `high` are its least and greatest above -inf. With fewer, the result is at most `low`.
    """
    for _ in range(COARSE_STEPS):
        middle = _between(low, high)
        too_few = _count_from(logits, count, middle) < keys
        low, high = where(too_few, low, middle), where(too_few, middle, high)
    # From here on a bound moves to a logit, so each step rules one out, even among ties.
    while any_lane(low < high):
        found, below, above = _split_at(logits, count, _between(low, high))
        low = where(found < keys - 1, low, where(found < keys, below, above))
        high = where(keys < found, high, where(found < keys, below, above))
    return low


@inline
def _between(low, high):
    middle = low * 0.5 + high * 0.5
    return where(low < middle, middle, high)


@inline
def _tally(found, logit, bound):
    return where(logit < bound, found + 1, found)


@inline
def _count_from(logits, count, bound):
    first = second = third = fourth = splat(bound, 0)
    for key in range(0, count * LANES, 4 * LANES):
        first = _tally(first, load(logits + key), bound)
        second = _tally(second, load(logits + (key + LANES)), bound)
        third = _tally(third, load(logits + (key + 2 * LANES)), bound)
        fourth = _tally(fourth, load(logits + (key + 3 * LANES)), bound)
    return (count + 3 & -4) - ((first + second) + (third + fourth))


@inline
def _nearer(state, logit, bound):
    fewer, below, above = state
    under = logit < bound
    return (
        where(under, fewer + 1, fewer),
        where(under, where(below < logit, logit, below), below),
        where(under, above, where(logit < above, logit, above)),
    )


@inline
def _split_at(logits, count, bound):
    """How many logits are not below `bound`, and the nearest on either side of it."""
    even = odd = splat(bound, 0), splat(bound, -math.inf), splat(bound, math.inf)
    for key in range(0, count * LANES, 2 * LANES):
        even = _nearer(even, load(logits + key), bound)
        odd = _nearer(odd, load(logits + (key + LANES)), bound)
    below, above = (
        where(even[1] < odd[1], odd[1], even[1]),
        where(even[2] < odd[2], even[2], odd[2]),
    )
    return (count + 1 & -2) - (even[0] + odd[0]), below, above


@intrinsic
def write_bits(_, words, logits, bound):
    """For each lane, a word with a bit for each of WORD logits that is not below `bound`."""

    def emit(context, builder, signature, args):
        kind = ir.VectorType(ir.IntType(WORD), LANES)
        bits = ir.Constant(kind, None)
        for key in range(WORD):
            at = builder.gep(args[1], [kind.element(key * LANES)])
            logit = builder.load(vector_at(builder, at, args[2].type.element), align=1)
            marked = builder.or_(bits, ir.Constant(kind, [1 << key] * LANES))
            bits = builder.select(builder.fcmp_ordered("<", logit, args[2]), bits, marked)
        builder.store(bits, vector_at(builder, args[0], kind.element), align=1)

    return types.none(words, logits, bound), emit


@intrinsic
def _set_bits(_, word):
    return word(word), lambda _, builder, __, args: call_llvm(
        builder, "ctpop.i64", args[0].type, args
    )


@inline
def list_bits(numbers, words, count):
    """Writes the numbers of the bits that are set in one lane's words, and returns how many.

    Eight at a time, past the end if need be: a loop for each bit would be mispredicted.
    """
    found = 0
    for word in range(count):
        bits = words[word * LANES]
        place, found = found, found + _set_bits(bits)
        while True:
            for i in range(8):
                numbers[place + i] = word * WORD + trailing_zeros(bits)
                bits &= bits - 1
            place += 8
            if not bits:
                break
    return found
