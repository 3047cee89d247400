"""Finds the layers, builds and checks every new block, and only then changes the model."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from ..blocks.base import positive
from ..fusion import residual
from ..registry import BUILT_IN, build_at, info, spec
from ..suggest import unknown
from . import subclass
from .adapter import Adapter
from .carry import carry
from .families import ADAPTERS
from .report import LayerReport, SwapReport
from .search import check_model, find
from .trial import Verdicts, is_meta, objection, settle

Choice = str | Iterable[str] | Callable[[str], bool] | None


def swap(
    model: nn.Module,
    name: str,
    *,
    layers: Choice = None,
    adapters: Sequence[type[Adapter]] = (),
    **options: Any,
) -> SwapReport:
    """Replaces the attention in `model`, in place, with the block `name` and its `options`.

    `layers` chooses among them by names, by patterns such as "layers.0.*", or by a function of the
    name. `adapters` are your own, for other hosts. After an error the model is as it was.
    """
    check_model(model, "swap")
    if not isinstance(name, str):
        raise TypeError("swap takes a block's name; unpack a mapping, as in swap(model, **spec)")
    name = info(name).name
    found = _find(model, [*adapters, *ADAPTERS])
    chosen = _choose(list(found), layers)
    siblings: Counter[Any] = Counter()
    planned, skipped = [], {}
    verdicts: Verdicts = {}
    # Whatever the caller's mode, new weights can be trained exactly if the old ones could.
    inference = any(parameter.is_inference() for parameter in model.parameters())
    with torch.inference_mode(inference), torch.set_grad_enabled(not inference):
        for path, adapter in found.items():
            family = (path.rpartition(".")[0], type(adapter))
            index = siblings[family]
            siblings[family] += 1
            plan = (
                _plan(adapter, index, name, options, verdicts) if path in chosen else "not chosen"
            )
            if isinstance(plan, str):
                skipped[path] = plan
            else:
                planned.append((adapter, *plan))

    for adapter, block, layer in planned:
        if block is None:
            subclass.install(adapter, settle if is_meta(adapter.layer) else None)
        else:
            subclass.remove(adapter.layer)
            adapter.install(block, layer.exact)
    swapped = [layer for _, _, layer in planned]
    paths = [layer.name for layer in swapped] or [path for path in found if path in chosen]
    report = SwapReport({"name": name, "layers": paths, **options}, swapped, skipped)
    if not swapped:
        warnings.warn(f"the model is unchanged. {report}", stacklevel=2)
    return report


def _find(model: nn.Module, adapters: list[type[Adapter]]) -> dict[str, Adapter]:
    found = find(model, adapters)
    if not found:
        wanted = "".join(f"\n- {kind.looks_for or kind.__name__}" for kind in adapters)
        raise ValueError(
            f"found no attention to swap in {type(model).__name__}. Looked for:{wanted}\n"
            "For another host, subclass attnzoo.Adapter and pass it in `adapters`"
        )
    return found


def _choose(paths: list[str], layers: Choice) -> set[str]:
    if layers is None:
        return set(paths)
    chosen: set[str] = set()
    if callable(layers):
        chosen.update(filter(layers, paths))
    else:
        for pattern in [layers] if isinstance(layers, str) else layers:
            matching = [
                path
                for path in paths
                if path == pattern
                or fnmatchcase(path, str(pattern))
                or fnmatchcase(path, f"{pattern}.*")
            ]
            if not matching:
                raise unknown("layer", pattern, paths)
            chosen.update(matching)
    if not chosen:
        raise ValueError(f"`layers` chooses none of the attention layers: {', '.join(paths)}")
    return chosen


def _plan(
    adapter: Adapter, index: int, name: str, options: dict[str, Any], verdicts: Verdicts
) -> tuple[nn.Module | None, LayerReport] | str:
    """The block for one layer, with its weights in it, or the reason to leave the layer alone.

    There is no block where the layer's fast path serves.
    """
    host = adapter.read()
    host = next((other for other in host.also if info(other.kind).name == name), host)
    name = info(host.kind).name if name == host.loosely and not options else name
    same_kind = info(host.kind).name == name
    own = host.options if same_kind else {}
    settled = info(name).options | {"num_heads": host.num_heads} | own
    exact = same_kind and all(key in settled and settled[key] == options[key] for key in options)
    if host.keep:
        return host.keep
    if exact and adapter.has_forward():
        kept = dict.fromkeys(host.weights, "")
        report = LayerReport(adapter.name, {"name": name} | settled, True, kept)
        reason = None if is_meta(adapter.layer) else objection(adapter, verdicts)
        return reason or (None, report)
    if exact and (host.inexact or host.lost):
        return f"{name} has no exact equal of {host.inexact or ', '.join(host.lost)}"
    if name == "window" and own and options.get("window_size", 0) not in (0, own["window_size"]):
        shifted = own.get("shift", index % 2)
        own = own | {"shift": positive("window_size", options["window_size"]) // 2 * bool(shifted)}

    place = {"layer_index": index, **adapter.place()}
    place |= {"num_heads": host.num_heads} if host.num_heads else {}
    try:
        block = build_at({"name": name} | own | options, host.dim, **place)
    except ValueError as error:
        raise ValueError(f"{error} (for {adapter.name or 'the model'})") from error
    adapter.prepare(block)
    tensors = [*host.weights.values(), *adapter.layer.parameters()]
    like = next((x for x in tensors if x.is_floating_point()), torch.empty(0))
    block.to(like.device, like.dtype)
    report = LayerReport(adapter.name, spec(block), exact)
    carry(host, block, report)
    if not like.is_meta and type(block) not in BUILT_IN:
        with torch.no_grad():
            side = 8 * getattr(block, "multiple", 1)
            sample = like.new_zeros(1, side, side, host.dim)
            residual(sample, nn.Identity(), block.eval(), host.dim)
    return block.train(adapter.layer.training), report
