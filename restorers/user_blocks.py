"""Blocks that live in a user's own file, named as `my_file.py:MyBlock`."""

import dis
import hashlib
import inspect
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

import attnzoo
from attnzoo.registry import BUILT_IN
from attnzoo.suggest import unknown

_MODULE_PREFIX = "attnzoo_user_"
_digests: dict[str, str] = {}  # by module name, of the source as it was when it ran


def load_block(reference: str) -> str:
    """Run the file, register the class unless the file did, and return the block's name."""
    file, _, class_name = reference.rpartition(":")
    if not file.endswith(".py") or not class_name:
        raise ValueError(f"write a block of your own as my_file.py:MyBlock, not {reference!r}")
    path = Path(file).expanduser()
    if not path.is_file():
        raise ValueError(f"no such block file: {file}")
    module = _run_file(path.resolve())
    classes = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, nn.Module)
    }
    if class_name not in classes:
        raise ValueError(f"{file}: {unknown('nn.Module class', class_name, list(classes))}")
    for name in attnzoo.names():
        if attnzoo.info(name).cls is classes[class_name]:
            return name
    name = f"{path.name}:{class_name}"
    try:
        attnzoo.register(name)(classes[class_name])
    except TypeError as error:
        raise ValueError(f"{file}: {error}") from error
    return attnzoo.info(name).name


def is_reference(name: str) -> bool:
    return ".py:" in name or name.endswith(".py")


def with_blocks_loaded(attention: Any) -> Any:
    """An `attention` argument, with each file reference replaced by its registered name."""
    if isinstance(attention, list | tuple):
        return [with_blocks_loaded(layer) for layer in attention]
    if isinstance(attention, Mapping) and "name" in attention:
        return {**attention, "name": with_blocks_loaded(attention["name"])}
    if isinstance(attention, str):
        return load_block(attention) if is_reference(attention) else attention
    raise ValueError(f"a block is a name, or a mapping with `name` and options: got {attention!r}")


def options_with_blocks_loaded(options: Mapping[str, Any]) -> dict[str, Any]:
    """A preset's options, whose attention may be `my_file.py:MyBlock`."""
    return {k: with_blocks_loaded(v) if k == "attention" else v for k, v in options.items()}


def source_digests(config: Mapping[str, Any]) -> dict[str, str]:
    """A hash of the code behind each block of a model's config that attnzoo doesn't ship."""
    classes = {layer["name"]: attnzoo.info(layer["name"]).cls for layer in config["attention"]}
    return {name: _source_digest(cls) for name, cls in classes.items() if cls not in BUILT_IN}


def _source_digest(cls: type) -> str:
    if cls.__module__ in _digests:
        return _digests[cls.__module__]
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if file and Path(file).is_file():
        return _digest([_source(Path(file))])
    return _digest(_definitions(cls, cls.__module__, set()))


def _definitions(value: Any, module: str, seen: set[int]) -> Iterator[str]:
    """For a notebook or a prompt: the code and constants there that `value` reaches by name.

    A class there has no source to read. Run folders hold these hashes, so they must not change.
    """
    if isinstance(value, int | float | str | tuple):
        yield re.sub(r" at 0x\w+", "", repr(value))
        return
    value = value.fget if isinstance(value, property) else value
    if isinstance(value, FunctionType | staticmethod):
        value = inspect.unwrap(value)
    if getattr(value, "__module__", None) != module or id(value) in seen:
        return
    seen.add(id(value))
    parts: list[Any] = []
    if isinstance(value, type):
        # Python's own entries include the class's line number.
        own = (v for k, v in vars(value).items() if callable(v) or not k.startswith("__"))
        parts = [*value.__bases__, *own]
    elif inspect.isfunction(value):
        parts = [value.__defaults__, tuple((value.__kwdefaults__ or {}).items())]
        for code in _nested(value.__code__):
            parts += [(code.co_code, code.co_names), *code.co_consts]
            reads = (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
            parts += map(value.__globals__.get, reads)
    for part in parts:
        yield from _definitions(part, module, seen)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def failure_in_user_code(error: BaseException) -> str | None:
    """One line on where in a block file `error` arose, if it passed through one."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").startswith(_MODULE_PREFIX):
            return f"{frame.f_code.co_filename}, line {line}: {type(error).__name__}: {error}"
    return None


def _run_file(path: Path) -> ModuleType:
    """Always from source: Python's bytecode cache can miss a quick edit."""
    module = ModuleType(_MODULE_PREFIX + path.stem)
    module.__file__ = str(path)
    imported_before = set(sys.modules)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.parent))
    try:
        sources = [_source(path)]
        exec(compile(sources[0], path, "exec"), vars(module))
    except Exception as error:
        cause = failure_in_user_code(error) or f"{path}: {type(error).__name__}: {error}"
        raise ValueError(cause) from error
    finally:
        sys.path.remove(str(path.parent))
    # Modules that the file imports from beside it are part of the block: hash them too, and
    # forget them, so that the next load sees their edits.
    names = [module.__name__]
    for name in sorted(set(sys.modules) - imported_before):
        file, top = getattr(sys.modules[name], "__file__", None) or "", name.partition(".")[0]
        beside = (
            Path(file) == path.with_name(f"{top}.py") or path.parent / top in Path(file).parents
        )
        if beside and file.endswith(".py") and top not in ("attnzoo", "restorers"):
            sources.append(_source(Path(file)))
            names.append(name)
            del sys.modules[name]
    _digests.update(dict.fromkeys(names, _digest(sources)))
    return module


def _source(path: Path) -> str:
    return decode_source(path.read_bytes())


def _digest(sources: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(sources).encode()).hexdigest()[:16]
