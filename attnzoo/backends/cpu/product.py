"""The matrix product inside every kernel, for operands that are already in cache."""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .simd import AVX512, FUSE, LANES, broadcast, function, vector_at

# The (rows, vectors) of sums that stay in registers, widest first. Without AVX-512, one vector
# takes two or four registers. Of two heights, the first serves only rows that it divides.
BLOCKS = ((5, 4), (6, 4), (8, 3), (8, 2), (10, 1), (8, 1)) if AVX512 else ((5, 1), (6, 1))
_LAST_HEIGHT = {width: height for height, width in BLOCKS}
PANEL = BLOCKS[0][1] * LANES
STRIP = 96  # rows to multiply at a time: whole blocks, and few enough to stay in cache


@function
def multiply(c, a, b, shape, add):
    """c = a·b, or c += a·b, where `shape` is (rows, columns, depth).

    `c` and `b` are (pointer, row step), and their rows are read and written in whole vectors.
    `a` is (pointer, row step, column step), so it may be a transpose.
    """
    rows, columns, depth = shape
    for column in range(0, columns, PANEL):
        panel, target = (b[0] + column, b[1]), (c[0] + column, c[1])
        _multiply_panel(target + a + panel + (rows, columns - column, depth), add)


@intrinsic
def _multiply_panel(_, operands, add):
    """Emits one loop for each of BLOCKS, and runs the one that fits the columns that are left."""

    def emit(context, builder, signature, args):
        *matrices, rows, columns, depth = cgutils.unpack_tuple(builder, args[0])
        element, index = context.get_value_type(operands[0].dtype), rows.type
        done = builder.append_basic_block()
        for height, width in BLOCKS:
            fits = builder.icmp_signed(">", columns, index((width - 1) * LANES))
            if height != _LAST_HEIGHT[width]:
                left_over = builder.srem(rows, index(height))
                fits = builder.and_(fits, builder.icmp_signed("==", left_over, index(0)))
            with builder.if_then(fits):
                with cgutils.for_range_slice(builder, index(0), rows, index(height)) as (top, _):
                    # Rows past the end repeat the last, which stores the same sums again.
                    block = [builder.add(top, index(i)) for i in range(height)]
                    last = builder.sub(rows, index(1))
                    block = [
                        builder.select(builder.icmp_signed("<", i, last), i, last) for i in block
                    ]
                    _emit_block(builder, element, matrices, block, width, depth, args[1])
                builder.branch(done)
        builder.branch(done)
        builder.position_at_end(done)

    return types.none(operands, types.boolean), emit


def _emit_block(builder, element, matrices, rows, width, depth, add):
    c, c_row, a, a_row, a_column, b, b_row = matrices

    def advance(pointer, count, step):
        return builder.gep(pointer, [builder.mul(count, step)])

    def vectors(pointer):
        starts = (builder.gep(pointer, [depth.type(i * LANES)]) for i in range(width))
        return [vector_at(builder, start, element) for start in starts]

    targets = [vector for row in rows for vector in vectors(advance(c, row, c_row))]
    sources = [advance(a, row, a_row) for row in rows]
    zero = ir.Constant(ir.VectorType(element, LANES), None)
    sums = [cgutils.alloca_once_value(builder, zero) for _ in targets]
    with cgutils.for_range(builder, depth) as loop:
        right = [builder.load(at, align=1) for at in vectors(advance(b, loop.index, b_row))]
        for i, source in enumerate(sources):
            left = broadcast(builder, builder.load(advance(source, loop.index, a_column)))
            for total, vector in zip(sums[i * width :], right, strict=False):
                term = builder.fmul(left, vector, flags=FUSE)
                builder.store(builder.fadd(builder.load(total), term, flags=FUSE), total)
    with builder.if_then(add):
        for total, target in zip(sums, targets, strict=True):
            builder.store(builder.fadd(builder.load(total), builder.load(target, align=1)), total)
    for total, target in zip(sums, targets, strict=True):
        builder.store(builder.load(total), target, align=1)
