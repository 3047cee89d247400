"""Blocks by name, with their declared properties."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar, Unpack, get_args, get_origin

from torch import nn

from .suggest import unknown

Block = TypeVar("Block", bound=type[nn.Module])
Spec = str | Mapping[str, Any]
"""A block's name, or a mapping with `name` and options."""

SYMMETRIES = ("translation", "rotation", "flip")


@dataclass(frozen=True)
class BlockInfo:
    """What is known about a registered block. `options` maps each one to its default."""

    name: str
    cls: type[nn.Module]
    aliases: tuple[str, ...]
    summary: str
    paper: str
    complexity: str
    symmetries: frozenset[str]
    options: dict[str, Any]
    departures: str = ""


_blocks: dict[str, BlockInfo] = {}  # by name and by alias
BUILT_IN: set[type] = set()
"""The classes of the blocks that come with attnzoo."""
OURS = "attnzoo."
"""Before a name, it means our block, even where someone's own has taken that name."""
_RESERVED = ("global", "window", "sliding", "adaptive", "downsampled", "tea", "channel", "group")


def register(
    name: str,
    *,
    aliases: Iterable[str] = (),
    paper: str = "",
    complexity: str = "",
    symmetries: Iterable[str] = (),
    departures: str = "",
) -> Callable[[Block], Block]:
    """Class decorator for a module that takes `dim` and keeps the shape (B, H, W, dim).

    Args:
        name: What `build`, configs and commands call the block, in any letter case. It may be
            that of one of our later blocks, such as `linear`, which is then `attnzoo.linear`.
        aliases: Other names for it.
        paper: Where it comes from, for `info` and `attnzoo list`.
        complexity: Its cost in the pixels N, likewise.
        symmetries: Any of "translation", "rotation" and "flip", with the default options.
        departures: Where it differs from its paper, for `info` and `attnzoo list`.
    """
    if not isinstance(name, str):
        raise TypeError('register needs a name: write @attnzoo.register("my_block")')
    keys = [key.lower() for key in (name, *aliases)]
    declared = frozenset(symmetries)
    for symmetry in declared.difference(SYMMETRIES):
        raise unknown("symmetry", symmetry, SYMMETRIES)

    def add(cls: Block) -> Block:
        if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
            raise TypeError(f"block {name!r} must be a subclass of torch.nn.Module")
        options = _options(cls)
        if "dim" not in options:
            raise TypeError(f"{cls.__name__}.__init__ must take the channel count as `dim`")
        del options["dim"]
        for key in keys:
            # The same class defined again, as in a notebook, takes its own place.
            if key in _blocks and _path(_blocks[key].cls) != _path(cls) and not gives_way(key):
                raise ValueError(f"the name {key!r} is taken by {_path(_blocks[key].cls)}")
        for key in filter(gives_way, keys):
            _vacate(key)
        summary = inspect.cleandoc(cls.__doc__ or "").partition("\n")[0]
        entry = BlockInfo(
            keys[0], cls, tuple(keys[1:]), summary, paper, complexity, declared, options, departures
        )
        _blocks.update(dict.fromkeys(keys, entry))
        return cls

    return add


def gives_way(name: str) -> bool:
    """Whether a user's block or file may take this name from one of our blocks.

    All but the first eight do, so that a new block of ours breaks nobody's program.
    """
    entry = _blocks.get(name.lower())
    ours = entry is not None and entry.cls in BUILT_IN and entry.name not in _RESERVED
    return ours and not name.lower().startswith(OURS)


def _vacate(key: str) -> None:
    entry = _blocks.pop(key)
    name = OURS + key if key == entry.name else entry.name
    entry = replace(entry, name=name, aliases=tuple(each for each in entry.aliases if each != key))
    _blocks.update(dict.fromkeys((name, *entry.aliases), entry))


def _options(cls: type) -> dict[str, Any]:
    """Each argument's default. `**options: Unpack[...]` stands for those of a base class."""
    options = {}
    for parameter in inspect.signature(cls).parameters.values():
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            options[parameter.name] = parameter.default
        elif keys := _unpacked(parameter):
            bases = [_options(base) for base in cls.__bases__]
            inherited = {key: default for base in bases[::-1] for key, default in base.items()}
            options |= {key: inherited.get(key, parameter.empty) for key in keys}
    return options


def _unpacked(parameter: inspect.Parameter) -> list[str]:
    if parameter.kind is parameter.VAR_KEYWORD and get_origin(parameter.annotation) is Unpack:
        return list(get_args(parameter.annotation)[0].__annotations__)
    return []


def _path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def names() -> list[str]:
    """The registered blocks, without their aliases."""
    return [key for key, entry in _blocks.items() if key == entry.name]


def info(name: str) -> BlockInfo:
    """The properties of the block with this `name` or alias, in any letter case."""
    if (entry := find(name)) is None:
        raise unknown("attention block", name, _blocks)
    return entry


def find(name: str) -> BlockInfo | None:
    """`info`, or None for an unknown name."""
    if (key := name.lower()) in _blocks:
        return _blocks[key]
    entry = _blocks.get(key.removeprefix(OURS))
    return entry if entry and entry.cls in BUILT_IN else None


def build(name: str, dim: int, **options: Any) -> Any:
    """A new block.

    Args:
        name: One of `names()`, or an alias.
        dim: The channels of its maps.
        **options: The block's own, which `info(name).options` lists.
    """
    entry = info(name)
    parameters = inspect.signature(entry.cls).parameters.values()
    if all(_unpacked(each) for each in parameters if each.kind is each.VAR_KEYWORD):
        for option in options.keys() - entry.options.keys():
            raise unknown(f"{entry.name} option", option, entry.options)
    block = entry.cls(dim=dim, **options)
    if not hasattr(block, "dim"):
        vars(block)["dim"] = dim
    vars(block)["_built_as"] = {"name": entry.name, **options}
    return block


def build_at(block: Spec, dim: int, **place: Any) -> Any:
    """A block for one layer of a host.

    Args:
        block: A name, or a mapping with `name` and options, which win over `place`.
        dim: The channels of its maps.
        **place: `layer_index`, `level` and `num_heads`. The block gets those that it names.
    """
    options = {"name": block} if isinstance(block, str) else dict(block)
    if "name" not in options:
        raise ValueError(f"the attention {options} needs a `name`")
    entry = info(options.pop("name"))
    wanted = {key: value for key, value in place.items() if key in entry.options}
    return build(entry.name, dim, **wanted | options)


def spec(block: nn.Module) -> dict[str, Any]:
    """The name and options with which `build` makes this `block` again."""
    entry = next((entry for entry in _blocks.values() if entry.cls is type(block)), None)
    if entry and entry.cls in BUILT_IN:
        values = vars(block) | getattr(block, "qkv_options", {})
        return {"name": entry.name} | {option: values[option] for option in entry.options}
    # Another author's attributes need not mirror their arguments, so those are remembered.
    if "_built_as" in vars(block):
        return dict(vars(block)["_built_as"])
    raise ValueError(f"register {type(block).__name__} and make it with attnzoo.build to save it")
