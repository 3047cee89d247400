"""Gives a layer a subclass of its own class, whose `forward` tries a fast path first.

Nothing is kept on the layer itself, so its weights, copies and replicas need no care.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..fusion import READERS, fusing, has_hooks
from .adapter import Declined, FastPath

BLOCK = "attn.block."
"""Where the files of release 0.2.1 have the weights of a layer after an exact swap."""
Settle = Callable[[FastPath], bool]
"""Gives the layer its final class, or returns False if it is too early for that."""


class Recipe(NamedTuple):
    original: type
    fast_path: Any
    parts: tuple[type, ...] | None
    """The classes of the layer's modules, when the fast path passed its trial."""
    contiguous: bool
    """Whether the result is made so, since the code that takes it may `view` it."""
    settle: Settle | None = None
    """For a layer that still awaits its trial."""


def install(adapter: FastPath, settle: Settle | None = None) -> None:
    for part in _parts(adapter.layer) if adapter.method == "forward" else ():
        remove(part)  # the layer's fast path covers it
    adapter.layer.__class__ = _subclass(_recipe(adapter)._replace(settle=settle))


def is_installed(adapter: FastPath) -> bool:
    return getattr(adapter.layer, "_attnzoo", None) == _recipe(adapter)


def remove(layer: nn.Module) -> None:
    layer.__class__ = original_class(layer)


def original_class(layer: nn.Module) -> type[nn.Module]:
    kind = type(layer)
    return kind.__bases__[0] if "_attnzoo" in kind.__dict__ else kind


def _recipe(adapter: FastPath) -> Recipe:
    kind = type(adapter)
    parts = tuple(map(original_class, _parts(adapter.layer))) if kind.method == "forward" else None
    contiguous = not (adapter.feeds_its_like or kind.exact_class)
    return Recipe(original_class(adapter.layer), kind, parts, contiguous)


def _parts(layer: nn.Module) -> list[nn.Module]:
    children = [child for child in layer._modules.values() if child is not None]
    return children + [part for child in children for part in _parts(child)]


def _is_as_tried(layer: nn.Module, classes: tuple[type, ...]) -> bool:
    parts = _parts(layer)
    if len(parts) != len(classes):
        return False
    for part, kind in zip(parts, classes, strict=True):
        if (type(part) is not kind and original_class(part) is not kind) or has_hooks(part):
            return False
        if part.training and isinstance(part, nn.modules.dropout._DropoutNd) and part.p > 0:
            return False
    return True


def _wants_formula() -> bool:
    """A count, the reference and an exported graph get the layer's own code."""
    return not fusing() or torch.jit.is_tracing() or torch.compiler.is_exporting()


def _forward(recipe: Recipe) -> Callable[..., Any]:
    original, fast_path, classes, contiguous, settle = recipe
    own = getattr(original, fast_path.method)

    @wraps(own)
    def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _wants_formula() or not (classes is None or _is_as_tried(layer, classes)):
            return own(layer, *args, **kwargs)
        try:
            result = fast_path("", layer).forward(*args, **kwargs)
        except Declined:
            return own(layer, *args, **kwargs)
        return result.contiguous() if contiguous and isinstance(result, Tensor) else result

    @wraps(own)
    def untried(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        adapter = fast_path("", layer)
        adapter.feeds_its_like = not contiguous
        if settle and not torch.compiler.is_compiling() and settle(adapter):
            return getattr(type(layer), fast_path.method)(layer, *args, **kwargs)
        return own(layer, *args, **kwargs)

    return untried if settle else forward


def _load_from_state_dict(layer: Any, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
    start = prefix + BLOCK
    block = {key.removeprefix(start): x for key, x in state.items() if key.startswith(start)}
    if block and (renamed := layer._attnzoo.fast_path("", layer).from_block(block)):
        for name in block:
            del state[start + name]
        # Those files lack the indices and masks, which are never trained.
        own = layer.state_dict()
        constants = {name: own[name] for name, _ in layer.named_buffers() if name in own}
        state.update({prefix + name: x for name, x in constants.items()})
        state.update({f"{prefix}attn.{name}": x for name, x in renamed.items()})
    layer._attnzoo.original._load_from_state_dict(layer, state, prefix, *args)


def _reduce_ex(layer: Any, _: int) -> tuple[Any, ...]:
    """Pickle can't find the subclass by name, so it gets the means to make it again."""
    return _empty, (layer._attnzoo,), layer.__getstate__()


def _empty(recipe: Recipe) -> nn.Module:
    return object.__new__(_subclass(recipe))


@cache
def _subclass(recipe: Recipe) -> type[nn.Module]:
    members = {
        "_attnzoo": recipe,
        recipe.fast_path.method: _forward(recipe),
        "_load_from_state_dict": _load_from_state_dict,
        "__reduce_ex__": _reduce_ex,
        "__module__": recipe.original.__module__,  # by which torch.fx knows torch's own layers
    }
    kind = type(recipe.original.__name__, (recipe.original,), members)
    if recipe.original in READERS:
        READERS[kind] = READERS[recipe.original]
    return kind
