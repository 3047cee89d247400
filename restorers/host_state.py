"""What a model keeps on the Python side, where a CUDA graph's replay can't change it."""

import io
import random
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_PLAIN = bool, int, float, complex, str, bytes, np.generic, type(None)
_CHILDREN = "_modules", "_parameters", "_buffers"


class HostState:
    """A snapshot of the global generators, and of all that some modules can reach.

    That is their attributes at any depth, and the class attributes, globals and closures that are
    named by the code in their classes' files.

    Args:
        modules: The modules, by the names that `first_change` calls them.
        device: Where the graph runs. The values of tensors there are not the host's concern.
    """

    def __init__(self, modules: Mapping[str, nn.Module], device: torch.device) -> None:
        self.tensors: dict[str, Tensor] = {}
        """Those on the device."""
        self._device = device
        self._values: dict[str, Any] = {}
        classes = {c for net in modules.values() for m in net.modules() for c in type(m).__mro__}
        self._files = {c.__module__ for c in classes if not c.__module__.startswith("torch.")}
        self._seen: dict[int, Any] = {}  # kept alive, so that no id or address is used again
        waiting: deque[tuple[str, Any]] = deque(modules.items())
        waiting.append(("torch's CPU generator", torch.default_generator))
        self._values["Python's global generator"] = random.getstate()
        self._values["NumPy's global generator"] = _as_text(np.random.get_state(legacy=False))
        while waiting:
            name, value = waiting.popleft()
            self._values[name] = self._fingerprint(value)
            if not isinstance(value, _PLAIN) and id(value) not in self._seen:
                self._seen[id(value)] = value
                if _is_dense(value) and value.device == device:
                    self.tensors[name] = value
                waiting.extend((f"{name}.{key}", part) for key, part in self._parts(value))

    def first_change(self, later: "HostState") -> str | None:
        """The name of something that differs in a later snapshot."""
        before, after = self._values, later._values
        return next((name for name in before | after if before.get(name) != after.get(name)), None)

    def _fingerprint(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return repr(value)  # NaN would differ from itself
        if _is_dense(value):
            on_host = value.device != self._device and not value.is_meta
            content = value.detach().cpu().flatten().clone().view(torch.uint8) if on_host else None
            return value.data_ptr(), value.shape, content is not None and content.numpy().tobytes()
        if isinstance(value, np.ndarray):
            return value.tobytes()
        if isinstance(value, torch.Generator):
            return value.get_state().numpy().tobytes()
        if isinstance(value, random.SystemRandom | Iterator) and not isinstance(value, io.IOBase):
            return object()  # its state can't be read, so it counts as changed
        if isinstance(value, random.Random):
            return value.getstate()
        if isinstance(value, np.random.RandomState):
            return _as_text(value.get_state(legacy=False))
        if isinstance(value, np.random.Generator):
            return _as_text(value.bit_generator.state)
        return type(value)

    def _parts(self, value: Any) -> Iterator[tuple[Any, Any]]:
        if isinstance(value, Tensor | ModuleType):
            return
        if isinstance(value, type | FunctionType) and value.__module__ not in self._files:
            return
        if isinstance(value, dict):
            yield from ((k if isinstance(k, _PLAIN) else id(k), x) for k, x in list(value.items()))
        elif isinstance(value, list | tuple | set | frozenset | deque):
            yield from enumerate(list(value))
        elif isinstance(value, FunctionType):
            yield from _variables(value)
        elif isinstance(value, MethodType):
            yield from (("self", value.__self__), ("function", value.__func__))
        elif isinstance(value, partial):
            yield from enumerate((value.func, value.args, value.keywords))
        elif isinstance(value, property):
            yield "getter", value.fget
        elif isinstance(value, staticmethod | classmethod):
            yield "function", value.__func__
        else:
            for key, part in list(getattr(value, "__dict__", {}).items()):
                yield from part.items() if key in _CHILDREN else [(key, part)]
            for key in getattr(type(value), "__slots__", ()):
                yield key, getattr(value, key, None)
            if not isinstance(value, type):
                own = (c for c in type(value).__mro__ if c.__module__ in self._files)
                yield from ((c.__name__, c) for c in own)


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _as_text(state: Any) -> str:
    with np.printoptions(threshold=2**31):
        return repr(state)


def _names(code: CodeType) -> list[str]:
    inner = (name for x in code.co_consts if isinstance(x, CodeType) for name in _names(x))
    return [*code.co_names, *inner]


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    code, scope = function.__code__, function.__globals__
    yield from ((name, scope[name]) for name in _names(code) if name in scope)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents
