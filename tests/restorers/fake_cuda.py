"""A stand-in for CUDA graphs on a CPU: a tape of torch's operators.

As on a GPU, a capture runs the Python side but leaves every tensor and the device's generator as
they were, and a replay runs the operators alone, on the memory that they had.
"""

import warnings
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import attnzoo
from restorers import cuda_graphs

_WAIT = torch.ops.aten._local_scalar_dense.default
generator = torch.Generator()


def device_rand(shape):
    return torch.rand(shape, generator=generator)


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


class _Waits(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is _WAIT:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        return operator(*args, **kwargs or {})


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.originals, self.made = [], {}, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is _WAIT:
            raise RuntimeError("operation not permitted when stream is capturing")
        read = {x.untyped_storage() for x in _tensors((args, kwargs))}
        for storage in read - self.made - self.originals.keys():
            self.originals[storage] = storage.clone()
        arguments = tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}))
        result = operator(*args, **kwargs or {})
        new = {
            place: x.detach()
            for place, x in enumerate(tree_leaves(result))
            if isinstance(x, torch.Tensor) and x.untyped_storage() not in read
        }
        self.made.update(x.untyped_storage() for x in new.values())
        if operator.namespace != "profiler" and torch.Tag.inplace_view not in operator.tags:
            self.calls.append((operator, *arguments, new))
        return result

    def undo(self):
        for storage, original in self.originals.items():
            storage.copy_(original)
        for storage in self.made:
            storage.fill_(255)  # NaN

    @torch.no_grad()
    def replay(self):
        FakeCuda.replays += 1
        for operator, args, kwargs, new in self.calls:
            if FakeCuda.drops is None or FakeCuda.drops not in operator.name():
                results = tree_leaves(operator(*args, **kwargs))
                for place, x in new.items():
                    x.copy_(results[place])
                    if FakeCuda.noisy and FakeCuda.noisy in operator.name():
                        x.mul_(1 + 4e-3 * torch.arange(x.numel()).cos().view(x.shape))


class FakeCuda:
    """A replay leaves out the operators named `drops`, and rounds those named `noisy` its way."""

    active, replays, drops, noisy = False, 0, None, None
    get_rng_state, set_rng_state = generator.get_state, generator.set_state
    warning_of_waits = _Waits

    def __init__(self, device):
        pass

    @staticmethod
    def holds(x):
        return True

    @staticmethod
    def capturing():
        return FakeCuda.active

    def capture(self, call):
        state, tape = generator.get_state(), _Tape()
        try:
            with patch.object(FakeCuda, "active", True), tape:
                output = call()
        finally:
            tape.undo()
            generator.set_state(state)
        return tape.replay, output


@contextmanager
def fake_cuda():
    """Graphs are taped. The CPU's own kernels are not torch's operators, so they are left out."""
    with (
        patch.object(cuda_graphs, "Cuda", FakeCuda),
        patch.multiple(FakeCuda, replays=0, drops=None, noisy=None),
        attnzoo.use_backend("portable"),
    ):
        yield FakeCuda
