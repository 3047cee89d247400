"""Tells a lack of memory from other errors. On a CPU, torch has no class for it."""

import torch

# Torch's allocator and C++'s, each on POSIX and on Windows. All come as a RuntimeError.
_MESSAGES = "can't allocate memory", "not enough memory", "std::bad_alloc", "bad allocation"


def is_out_of_memory(error: BaseException) -> bool:
    kinds = torch.OutOfMemoryError | MemoryError
    return isinstance(error, kinds) or any(message in str(error) for message in _MESSAGES)
