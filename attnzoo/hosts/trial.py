"""Structure can mislead: someone's copy of a model may compute something else with its parts."""

import copy
import warnings
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch import use_backend
from ..fusion import has_hooks
from ..seeding import seeded
from . import subclass
from .adapter import Declined, FastPath

TOLERANCE = 1e-6  # relative, in float64: loose enough for a host that takes its softmax in float32


Verdicts = dict[Any, str | None]


def objection(adapter: FastPath, verdicts: Verdicts) -> str | None:
    """Why the adapter's fast path can't stand for its layer, or None if it can.

    Layers that differ only in the values of their weights share one trial, kept in `verdicts`.
    """
    layer = adapter.layer
    if not adapter.has_forward():
        return adapter.without_forward
    if adapter.exact_class or subclass.is_installed(adapter):
        return None
    if is_meta(layer):
        return "its weights are on the meta device, where it can't be tried"
    whole = adapter.method == "forward"
    for name, part in layer.named_modules() if whole else ():
        subject = f"its {name}" if name else "it"
        if "forward" in vars(part) or (name and has_hooks(part)):
            return f"{subject} has hooks, or a patched forward"
        if _overrides_forward(subclass.original_class(part)):
            return f"{subject} is a {type(part).__name__}, which overrides another class's forward"
    key = type(adapter), tuple(map(_description, layer.modules())) if whole else id(layer)
    if key not in verdicts:
        verdicts[key] = _verdict(adapter)
    return verdicts[key]


def is_meta(layer: nn.Module) -> bool:
    return any(x.is_meta for x in (*layer.parameters(), *layer.buffers()))


def settle(adapter: FastPath) -> bool:
    """Gives a layer that was swapped on the meta device its trial, if it has weights by now."""
    if is_meta(adapter.layer):
        return False
    subclass.remove(adapter.layer)
    if reason := objection(adapter, {}):
        kind = type(adapter.layer).__name__
        warnings.warn(f"a swapped {kind} runs its own code: {reason}", stacklevel=2)
    else:
        subclass.install(adapter)
    return True


def _description(module: nn.Module) -> tuple[Any, ...]:
    """All that its result may depend on, but for its children, weights and rate of DropPath."""
    settings = vars(module) | module._buffers | {"drop_prob": bool(getattr(module, "drop_prob", 0))}
    settings |= {"_buffers": None, "_modules": list(module._modules)}
    settings["_parameters"] = [
        (name, x.shape) for name, x in module.named_parameters(recurse=False)
    ]
    return subclass.original_class(module), *((key, _digest(x)) for key, x in settings.items())


def _digest(x: Any) -> Any:
    if not isinstance(x, Tensor):
        plain = isinstance(x, int | float | str | tuple | list | dict | set | None)
        return repr(x) if plain else id(x)
    content = x.detach().cpu().flatten().clone().view(torch.uint8).numpy()
    return x.shape, x.dtype, zlib.crc32(content.data)


def _verdict(adapter: FastPath) -> str | None:
    try:
        same = _agrees(adapter) if adapter.method == "forward" else _method_agrees(adapter)
    except Declined as reason:
        return str(reason)
    except Exception as error:  # the layer's code is anyone's
        first_line = str(error).partition("\n")[0]
        return f"its trial raised {type(error).__name__}: {first_line}"
    return None if same else "it gave another result on a trial input"


def _overrides_forward(kind: type) -> bool:
    """Such a class may differ only where a trial doesn't look, as on large images."""
    bases = [base for base in kind.__mro__ if base not in (nn.Module, nn.Sequential)]
    return sum("forward" in vars(base) for base in bases) > 1


def _method_agrees(adapter: FastPath) -> bool:
    args = adapter.sample()
    expected = getattr(adapter.layer, adapter.method)(*args)
    return torch.equal(adapter.forward(*args).cpu(), expected.cpu())


def _agrees(adapter: FastPath) -> bool:
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.device("cpu"),
        use_backend("portable"),
        seeded(0),
    ):
        layer = _precise(adapter.layer)
        for weight in layer.parameters():  # a weight of zero, as LoRA's are at first, hides its use
            fan_in = weight[0].numel() if weight.ndim > 1 else 1
            weight += torch.empty_like(weight).uniform_(-0.2, 0.2) * fan_in**-0.5
        copied = type(adapter)(adapter.name, layer)
        args = [_double(x) for x in copied.sample()]
        for training in (False, True):
            layer.train(training)
            for part in layer.modules():
                if isinstance(part, nn.modules.dropout._DropoutNd):
                    part.eval()  # the fast path never runs beside one that is active
            with seeded(0):
                result = copied.forward(*args)
            with seeded(0):
                expected = _own_result(layer, args)
            if not _same(result, expected):
                return False
    return True


def _precise(module: nn.Module) -> Any:
    # A result kept on a module, such as a pruned weight or an attention map, can't be deep-copied.
    kept = [x for part in module.modules() for x in vars(part).values() if isinstance(x, Tensor)]
    detached = {id(x): x.detach() for x in kept if not x.is_leaf}
    copied = copy.deepcopy(module, detached).to("cpu", torch.float64)
    for part in copied.modules():
        subclass.remove(part)
    return copied


def _double(x: Any) -> Any:
    return x.double() if isinstance(x, Tensor) and x.is_floating_point() else x


def _own_result(layer: nn.Module, args: list[Any]) -> Any:
    # Some hosts make coordinates in float32, whatever the type of the network that takes them.
    linears = [part for part in layer.modules() if isinstance(part, nn.Linear)]
    hooks = [x.register_forward_pre_hook(lambda _, given: given[0].double()) for x in linears]
    result = layer.forward(*args)
    for hook in hooks:
        hook.remove()
    return result


def _same(result: Any, expected: Any) -> bool:
    if isinstance(expected, tuple | list):
        return len(result) == len(expected) and all(map(_same, result, expected))
    if not isinstance(expected, Tensor):
        return bool(result == expected)
    fits = result.shape == expected.shape
    return fits and bool(
        (result - expected).double().norm() <= TOLERANCE * expected.double().norm()
    )
