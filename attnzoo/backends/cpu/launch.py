"""Compiles a kernel on first use, and runs its tasks on torch's own threads."""

import ctypes
import mmap
import os
import struct
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core.caching import FunctionCache
from numba.extending import intrinsic
from torch import Tensor

from .simd import AVX512, LANES, Pointer, whole_vectors

ALWAYS_FRESH = 2**25  # bytes from which malloc never reuses memory, so every page faults
_ELEMENTS = {torch.float32: types.float32, torch.float64: types.float64, torch.int64: types.int64}
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))

# at::parallel_for, from torch's stable C interface. A second pool would compete with torch's.
_library = next((Path(torch.__file__).parent / "lib").glob("*torch_cpu.[sd]*"))
_torch = ctypes.CDLL(str(_library))
_parallel_for = _torch.torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2

if sys.platform == "linux":
    # OpenMP's threads don't survive a fork, and a child that asked for them would wait for ever.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))

# glibc's malloc hands memory back, to fault it in again, until it has once freed a block this big.
# Any process gets there in time, so this changes no setting.
np.empty(ALWAYS_FRESH - 2**16, np.uint8)


class Scratch(NamedTuple):
    """An argument that reaches the kernel as a pointer to this much memory of the thread's own."""

    size: int
    dtype: torch.dtype = torch.float32


class Kernel:
    """Decorates `f(task, arguments)`. `f(count, *args)` then runs tasks 0 to count - 1.

    `arguments[0]` is `args`, with tensors as pointers. Tuples and named tuples may nest. Only a new
    dtype compiles again. Tasks must not share what they write: then no result depends on threads.
    """

    def __init__(self, source: Callable[..., None]) -> None:
        self.source = source
        self.compiled: dict[Any, Any] = {}

    def __call__(self, tasks: int, *args: Any) -> None:
        if not tasks:
            return
        threads = min(tasks, torch.get_num_threads())
        words: list[int] = []
        scratch: dict[int, int] = {}
        layout = _flatten(args, words, scratch)
        if layout not in self.compiled:
            signature = types.void(types.int64, types.CPointer(_numba_type(layout)))
            self.compiled[layout] = _compile(self.source, signature)

        header = [len(words), self.compiled[layout].address, tasks, threads]
        table = np.array(header + words * threads, np.int64)
        memory = torch.empty(threads, sum(scratch.values()), dtype=torch.uint8, device="cpu")
        address, step = memory.data_ptr(), memory.shape[1]
        for place, size in scratch.items():
            for_each_thread = range(address, address + threads * step, step)
            table[len(header) + place :: len(words)] = for_each_thread
            address += size
        if _parallel_for(0, threads, 1, _worker().address, table.ctypes.data):
            raise RuntimeError(f"torch could not start the threads of {self.source.__name__}")


def strided(x: Tensor) -> tuple[Any, ...]:
    """A tensor whose last axis is dense, and the strides of its other axes."""
    return x, *x.stride()[:-1]


def on_huge_pages(x: Tensor) -> Tensor:
    """Asks Linux for huge pages under a large new tensor, which saves most of its page faults."""
    memory = x.untyped_storage()
    if memory.nbytes() >= ALWAYS_FRESH and sys.platform == "linux":
        skipped = -memory.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(memory.data_ptr() + skipped)
        _torch.madvise(start, ctypes.c_size_t(memory.nbytes() - skipped), mmap.MADV_HUGEPAGE)
    return x


def new(like: Tensor, *shape: int) -> Tensor:
    """An empty, dense result."""
    return on_huge_pages(like.new_empty(shape))


def share_count(units: int, worthwhile: int) -> int:
    """How many tasks share `units` of work, if each keeps its own partial sums.

    About one for each `worthwhile` units, but never by the thread count, which would change sums.
    """
    wanted = min(max(units // worthwhile, 4), 64)
    return min(units, 2 ** (wanted.bit_length() - 1))  # a power of two divides most evenly


def sum_in_order(parts: Tensor, columns: int) -> Tensor:
    """Adds up the first `columns` of the tasks' results. Torch's sum depends on its threads."""
    return torch.from_numpy(np.einsum("i...->...", parts.numpy())[..., :columns]).contiguous()


def _flatten(values: tuple[Any, ...], words: list[int], scratch: dict[int, int]) -> tuple[Any, ...]:
    """Appends a tuple's 64-bit words, notes the bytes of each scratch, and returns its layout."""
    layout: list[Any] = [type(values)]
    for value in values:
        kind: Any
        if isinstance(value, int):
            kind, word = int, value
        elif isinstance(value, Scratch):
            scratch[len(words)] = max(whole_vectors(value.size), LANES) * value.dtype.itemsize
            kind, word = value.dtype, 0
        elif isinstance(value, tuple):
            layout.append(_flatten(value, words, scratch))
            continue
        elif value is None:
            kind, word = torch.float32, 0
        elif isinstance(value, float):
            kind, word = float, struct.unpack("q", struct.pack("d", value))[0]
        else:
            kind, word = value.dtype, value.data_ptr()
        layout.append(kind)
        words.append(word)
    return tuple(layout)


def _numba_type(layout: Any) -> types.Type:
    if isinstance(layout, tuple):
        return types.BaseTuple.from_types([_numba_type(item) for item in layout[1:]], layout[0])
    return {int: types.int64, float: types.float64}.get(layout) or Pointer(_ELEMENTS[layout])


def _compile(source: Callable[..., None], signature: Any) -> Any:
    # Numba's cache watches only the function's own file, and processes that add signatures to one
    # name can race. So each version of each signature is cached under a name of its own.
    version = zlib.crc32(_SOURCES + f"{signature} {AVX512}".encode())
    source = FunctionType(source.__code__, source.__globals__)
    source.__qualname__ += f"_{version:x}"
    build = partial(numba.cfunc, signature, error_model="numpy")
    try:
        return build(cache=True)(source)
    except Exception:  # a damaged file raises whatever unpickling it does
        with suppress(RuntimeError, OSError):  # or there is nowhere to write the cache
            FunctionCache(source).flush()
            return build(cache=True)(source)
        return build()(source)


@intrinsic
def _run_task(_, address, task, arguments):
    def emit(context, builder, signature, args):
        kind = ir.FunctionType(ir.VoidType(), [args[1].type, args[2].type])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.none(address, task, arguments), emit


def _work(begin, end, table):
    """`table` is a header, then each thread's copy of the arguments."""
    words, address, tasks, threads = table[0], table[1], table[2], table[3]
    for thread in range(begin, end):
        for task in range(tasks * thread // threads, tasks * (thread + 1) // threads):
            _run_task(address, task, table + (4 + thread * words))


@cache
def _worker() -> Any:
    return _compile(_work, types.void(types.int64, types.int64, Pointer(types.int64)))
