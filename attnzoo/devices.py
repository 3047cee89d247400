"""What torch offers for a GPU alone: waiting for it, and a class for its lack of memory."""

import torch

# Torch's allocator and C++'s, on POSIX and on Windows; then CUDA's driver and its libraries.
_MESSAGES = "can't allocate memory", "not enough memory", "std::bad_alloc", "bad allocation"
_GPU_MESSAGES = "out of memory", "ALLOC_FAILED"


def is_out_of_memory(error: BaseException) -> bool:
    kinds = torch.OutOfMemoryError | MemoryError
    return isinstance(error, kinds) or any(x in str(error) for x in (*_MESSAGES, *_GPU_MESSAGES))


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
