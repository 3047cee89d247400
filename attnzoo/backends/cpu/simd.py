"""Pointers and 16-lane vectors for Numba. LLVM maps a vector to the registers that a CPU has."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    register_jitable,
    register_model,
    type_callable,
)

LANES = 16
AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
INT32 = ir.IntType(32)
FUSE = ("contract",)  # the only liberty taken with IEEE arithmetic, so NaN and infinity survive

function = register_jitable(error_model="numpy")
inline = register_jitable(error_model="numpy", forceinline=True)


class Pointer(types.CPointer):
    """As in C: `p[i]` is an element, and `p + i` a pointer."""


class Vector(types.Type):
    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


register_model(Pointer)(models.PointerModel)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager, vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, LANES))


def shuffle(builder, a, b, lanes):
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(INT32, len(lanes)), lanes))


def broadcast(builder, value):
    empty = ir.Constant(ir.VectorType(value.type, LANES), None)
    return shuffle(builder, builder.insert_element(empty, value, INT32(0)), empty, [0] * LANES)


def vector_at(builder, pointer, element):
    return builder.bitcast(pointer, ir.VectorType(element, LANES).as_pointer())


def _widen(context, builder, value, kind, vector):
    """A vector as it is, or a number in every lane."""
    if isinstance(kind, Vector):
        return value
    return broadcast(builder, context.cast(builder, value, kind, vector.dtype))


def call_llvm(builder, name, result, args):
    """Calls one of LLVM's own functions."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), args)


def _lanewise(ops: list[Any], emit: Callable[..., Any], result: Vector | None = None) -> None:
    """Defines binary `ops` between a vector and a vector or number."""

    def typer(a, b):
        vectors = [x for x in (a, b) if isinstance(x, Vector)]
        return result or vectors[0] if vectors else None

    def lower(context, builder, signature, args):
        vector = next(kind for kind in signature.args if isinstance(kind, Vector))
        pairs = zip(args, signature.args, strict=True)
        return emit(builder, *(_widen(context, builder, *pair, vector) for pair in pairs))

    for op in ops:
        type_callable(op)(lambda context: typer)
        for kinds in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(op, *kinds)(lower)


_lanewise([operator.add, operator.iadd], lambda ir, a, b: ir.fadd(a, b, flags=FUSE))
_lanewise([operator.sub, operator.isub], lambda ir, a, b: ir.fsub(a, b, flags=FUSE))
_lanewise([operator.mul, operator.imul], lambda ir, a, b: ir.fmul(a, b, flags=FUSE))
_lanewise([operator.truediv], lambda ir, a, b: ir.fdiv(a, b))
_lanewise([operator.lt], lambda ir, a, b: ir.fcmp_ordered("<", a, b), Vector(types.boolean))


@type_callable(operator.add)
def _type_advance(context):
    return lambda a, b: a if isinstance(a, Pointer) and isinstance(b, types.Integer) else None


@lower_builtin(operator.add, Pointer, types.Integer)
def _advance(context, builder, signature, args):
    return builder.gep(args[0], [args[1]])


@intrinsic
def given(_, pointer):
    """Whether the argument was a tensor, and not None."""
    return types.boolean(pointer), lambda _, builder, __, args: cgutils.is_not_null(builder, *args)


@intrinsic
def splat(_, like, value):
    """`value` in every lane, in the type of the pointer or vector `like`."""
    vector = Vector(like.dtype)

    def emit(context, builder, signature, args):
        return _widen(context, builder, args[1], value, vector)

    return vector(like, value), emit


@intrinsic
def lane_numbers(_, like):
    def emit(context, builder, signature, args):
        return ir.Constant(context.get_value_type(signature.return_type), list(range(LANES)))

    return Vector(like.dtype)(like), emit


@intrinsic
def where(_, condition, a, b):
    vector = a if isinstance(a, Vector) else b

    def emit(context, builder, signature, args):
        yes, no = (_widen(context, builder, args[i], signature.args[i], vector) for i in (1, 2))
        return builder.select(args[0], yes, no)

    return vector(condition, a, b), emit


@intrinsic
def load(_, pointer):
    def emit(context, builder, signature, args):
        element = context.get_value_type(pointer.dtype)
        return builder.load(vector_at(builder, args[0], element), align=1)

    return Vector(pointer.dtype)(pointer), emit


@intrinsic
def store(_, pointer, vector):
    def emit(context, builder, signature, args):
        builder.store(args[1], vector_at(builder, args[0], args[1].type.element), align=1)

    return types.none(pointer, Vector(pointer.dtype)), emit


@intrinsic
def prefetch(_, pointer):
    """Starts to bring an address into the second-level cache. Any address is safe."""

    def emit(context, builder, signature, args):
        address = builder.bitcast(args[0], cgutils.voidptr_t)
        call_llvm(builder, "prefetch.p0", ir.VoidType(), [address, INT32(0), INT32(2), INT32(1)])

    return types.none(pointer), emit


@intrinsic
def _masked(_, pointer, count, vector, write):
    """Writes the first `count` lanes of `vector`, or reads over them."""

    def emit(context, builder, signature, args):
        lanes = ir.Constant(ir.VectorType(INT32, LANES), list(range(LANES)))
        mask = builder.icmp_signed("<", lanes, broadcast(builder, builder.trunc(args[1], INT32)))
        place = [vector_at(builder, args[0], args[2].type.element), INT32(1), mask]
        suffix = f"v{LANES}f{vector.dtype.bitwidth}.p0"
        if not write.literal_value:
            return call_llvm(builder, f"masked.load.{suffix}", args[2].type, [*place, args[2]])
        call_llvm(builder, f"masked.store.{suffix}", ir.VoidType(), [args[2], *place])
        return args[2]

    if isinstance(write, types.BooleanLiteral):
        return vector(pointer, types.int64, vector, write), emit


@inline
def load_first(pointer, count):
    """Reads at most `count` elements. The other lanes are zero."""
    if not AVX512 and count >= LANES:  # elsewhere a mask is slow
        return load(pointer)
    return _masked(pointer, count, splat(pointer, 0), False)


@inline
def store_first(pointer, count, vector):
    """Writes at most `count` elements."""
    if not AVX512 and count >= LANES:
        store(pointer, vector)
    else:
        _masked(pointer, count, vector, True)


@intrinsic
def lane_sum(_, vector):
    def emit(context, builder, signature, args):
        x = args[0]
        while half := x.type.count // 2:
            x = builder.fadd(*(shuffle(builder, x, x, list(range(i, i + half))) for i in (0, half)))
        return builder.extract_element(x, INT32(0))

    return vector.dtype(vector), emit


@intrinsic
def transpose(_, target, target_row, source, source_row):
    """Transposes a square of LANES × LANES. The numbers are the steps between rows."""

    def emit(context, builder, signature, args):
        element, half = context.get_value_type(source.dtype), LANES // 2

        def row(pointer, step, i):
            return vector_at(
                builder, builder.gep(pointer, [builder.mul(step, step.type(i))]), element
            )

        rows = [builder.load(row(*args[2:], i), align=1) for i in range(LANES)]
        zips = [[start + i // 2 + i % 2 * LANES for i in range(LANES)] for start in (0, half)]
        for _ in range(half.bit_length()):
            rows = [shuffle(builder, rows[i], rows[i + half], z) for i in range(half) for z in zips]
        for i, vector in enumerate(rows):
            builder.store(vector, row(*args[:2], i), align=1)

    return types.none(target, types.int64, source, types.int64), emit


@inline
def fill(pointer, count, value):
    """Writes whole vectors."""
    for i in range(0, count, LANES):
        store(pointer + i, splat(pointer, value))


@inline
def prefetch_run(pointer, first, end):
    """The elements from `first` to `end`."""
    for i in range(first, end, LANES):
        prefetch(pointer + i)


@inline
def add_to(pointer, vector):
    store(pointer, load(pointer) + vector)


@inline
def whole_vectors(count):
    """`count`, rounded up to a multiple of LANES."""
    return (count + LANES - 1) & -LANES


@intrinsic
def lane_max(_, vector):
    """Where a lane is NaN, the result may be any lane."""

    def emit(context, builder, signature, args):
        x = args[0]
        while half := x.type.count // 2:
            a, b = (shuffle(builder, x, x, list(range(i, i + half))) for i in (0, half))
            x = builder.select(builder.fcmp_ordered("<", a, b), b, a)
        return builder.extract_element(x, INT32(0))

    return vector.dtype(vector), emit


@intrinsic
def any_lane(_, condition):
    def emit(context, builder, signature, args):
        bits = builder.bitcast(args[0], ir.IntType(LANES))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(condition), emit
