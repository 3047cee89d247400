"""The tensors in a file of `torch.save` or TorchScript that torch's weights-only loader refuses.

That loader knows only protocol 2, and stops at any object, even a NumPy scalar. Here no name in a
file is imported or called: each stands for an empty shell, or for one of the functions below.
"""

import io
import pickle
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, ClassVar

import torch
from torch import Tensor

_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_MOST_COMPRESSED = 20  # torch stores tensors as they are, but people repack archives


class _Shell(dict[Any, Any]):
    """In place of any object. It keeps a mapping's items and an object's attributes."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    attributes: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        pass

    append = extend


# The one in C allocates a memo as long as any index that a damaged file gives.
class _Unpickler(pickle._Unpickler):
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, content: IO[bytes], room: int) -> None:
        super().__init__(content, encoding="latin1")
        self.room = room
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name == "_rebuild_tensor_v2":
            return lambda flat, start, shape, strides, *_: flat.as_strided(shape, strides, start)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type(name, (_Shell,), {})

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == "module":  # a class, with its source
            return identity[1]
        _, kind, key, _, count, *_ = identity
        if key not in self.storages:
            dtype = _DTYPES[kind.__name__]
            self._spend(count * dtype.itemsize)
            self.storages[key] = torch.zeros(count, dtype=dtype)
        return self.storages[key]

    def get_extension(self, code: int) -> None:
        """Pickle's own takes real classes from a cache of the process, past `find_class`."""
        self.stack.append(_Shell)

    def _set_state(self) -> None:
        """Pickle's own would also call a tensor's `__setstate__`, which can enlarge it."""
        state = self.stack.pop()
        if isinstance(self.stack[-1], _Shell):
            self.stack[-1].attributes = state

    def _read_bytearray(self) -> None:
        """Pickle's own first fills as many bytes as the file claims."""
        length = int.from_bytes(self.read(8), "little")
        self._spend(length)
        self.stack.append(self.read(length))

    def _spend(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise EOFError("its contents are larger than the file")

    dispatch: ClassVar[Any] = pickle._Unpickler.dispatch | {
        pickle.BUILD[0]: _set_state,
        pickle.BYTEARRAY8[0]: _read_bytearray,
    }


def read_without_objects(file: Path) -> Any:
    """What was saved, with dicts for objects. For a whole model, its state dict."""
    size = file.stat().st_size
    with file.open("rb") as content:
        zipped = content.read(2) == b"PK"
        content.seek(0)
        stored = _from_archive(content, size) if zipped else _from_stream(content, size)
    if type(stored) is dict:
        return {key: _weights_or(value) for key, value in stored.items()}
    return _weights_or(stored)


def _weights_or(stored: Any) -> Any:
    return dict(_state_of(stored, "", set())) or stored


def _from_archive(content: IO[bytes], size: int) -> Any:
    with zipfile.ZipFile(content) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > _MOST_COMPRESSED * size:
            raise EOFError("its entries are larger than the file")
        folder = archive.namelist()[0].partition("/")[0]
        records = io.BytesIO(archive.read(f"{folder}/data.pkl"))
        unpickler = _Unpickler(records, _MOST_COMPRESSED * size)
        stored = unpickler.load()
        for key, storage in unpickler.storages.items():
            with archive.open(f"{folder}/data/{key}") as entry:
                _fill(storage, entry)
    return stored


def _from_stream(content: IO[bytes], size: int) -> Any:
    """The format before torch 1.6: five pickles, then each storage after its length."""
    unpickler = _Unpickler(content, size)
    records = []
    for _ in range(5):
        unpickler.memo.clear()  # type: ignore[attr-defined]
        records.append(unpickler.load())
    *_, stored, keys = records
    if set(keys) != set(unpickler.storages):
        raise EOFError("some tensors have no values")
    for key in keys:
        content.read(8)
        _fill(unpickler.storages[key], content)
    return stored


def _fill(storage: Tensor, source: Any) -> None:
    if source.readinto(storage.view(torch.uint8).numpy()) != storage.nbytes:
        raise EOFError("a tensor is cut short")


def _state_of(module: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    attributes = module.attributes if isinstance(module, _Shell) else None
    if not isinstance(attributes, dict) or id(module) in seen:
        return
    seen.add(id(module))
    # TorchScript keeps them all as plain attributes.
    for part in [attributes[key] for key in _MODULE_PARTS if key in attributes] or [attributes]:
        for name, value in part.items():
            if isinstance(value, Tensor):
                yield f"{prefix}{name}", value
            else:
                yield from _state_of(value, f"{prefix}{name}.", seen)
