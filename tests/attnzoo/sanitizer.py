"""Makes Triton's interpreter fail where a GPU would fault or race.

By itself it reads any address that is mapped, and runs programs in turn, which hides both.
"""

import numpy as np
import torch
from triton.runtime.interpreter import GridExecutor, interpreter_builder


class Launch:
    """The tensors of one launch, and which program wrote each of their elements."""

    def __init__(self, arguments):
        storages = (x.untyped_storage() for x in arguments if isinstance(x, torch.Tensor))
        self.sizes = {x.data_ptr(): x.nbytes() for x in storages}
        self.writers = {}

    def touch(self, pointers, mask, write):
        active = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        addresses = pointers.data[active].astype(np.int64)
        if not addresses.size:
            return
        width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        low, high = addresses.min(), addresses.max() + width
        start = next((x for x, size in self.sizes.items() if x <= low and high <= x + size), None)
        assert start is not None, "an access is out of bounds"
        if write and start not in self.writers:
            self.writers[start] = np.zeros(self.sizes[start] // width, np.int64)
        if start in self.writers:
            x, y, z = interpreter_builder.grid_idx
            writers, at = self.writers[start], (addresses - start) // width
            program = 1 + x + (y << 31) + (z << 47)
            assert ((writers[at] == 0) | (writers[at] == program)).all(), "two programs race"
            if write:
                writers[at] = program


def sanitize(monkeypatch):
    """Checks every load, store and atomic until `monkeypatch` is undone."""
    launch, call = Launch([]), GridExecutor.__call__

    def start(executor, *args, **options):
        nonlocal launch
        launch = Launch([*args, *options.values()])
        return call(executor, *args, **options)

    def watch(name, pointers, mask, write):
        original = getattr(interpreter_builder, name)

        def access(*args):
            launch.touch(args[pointers], args[mask], write)
            return original(*args)

        monkeypatch.setattr(interpreter_builder, name, access)

    monkeypatch.setattr(GridExecutor, "__call__", start)
    watch("create_masked_load", 0, 1, write=False)
    watch("create_masked_store", 0, 2, write=True)
    watch("create_atomic_rmw", 1, 3, write=False)
