"""Traces each kind of layer or call once, and writes the others as copies of its nodes."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from onnx import NodeProto
from onnx.helper import make_node
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from restorers.exporting.marks import between, copied, key_of, mark, new_key

_TRAINING_ONLY = {"drop_path", "drop_prob"}  # ours and timm's, which differ from layer to layer
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)  # their owners index them
_PLAIN = (int, float, str, type(None), torch.SymInt, torch.dtype, torch.device)


class Repeats:
    """The calls of one trace."""

    def __init__(self) -> None:
        self.traced: dict[Hashable, tuple[int, Tensor]] = {}

    def call(self, kind: Hashable, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`. Functions of one `kind` must compute the same from their arguments."""
        leaves, structure = tree_flatten(args)
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        given = kind, str(structure), _description([_layout(x) for x in leaves])
        if given in self.traced:
            key, result = self.traced[given]
            return mark("Repeat", key, tensors, [result])[0]
        key = new_key()
        marked = iter(mark("Enter", key, tensors, tensors))
        leaves = [next(marked) if isinstance(x, Tensor) else x for x in leaves]
        result = function(*tree_unflatten(leaves, structure))
        if not isinstance(result, Tensor):
            return result
        self.traced[given] = key, result
        return mark("Leave", key, [result], [result])[0]

    def share_layers(self, net: nn.Module) -> None:
        """Wraps, in place, each member of a list of layers that has a twin."""
        places = [
            (parent, name, child, _description(child))
            for parent in net.modules()
            if isinstance(parent, nn.Sequential | nn.ModuleList)
            for name, child in parent.named_children()
            if any(child.children()) and not isinstance(child, _CONTAINERS)
        ]
        twins = Counter(kind for *_, kind in places)
        for parent, name, child, kind in places:
            if twins[kind] > 1:
                parent.add_module(name, _Shared(child, partial(self.call, kind)))


class _Shared(nn.Module):
    def __init__(self, layer: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.shared_layer, self.shared_call = layer, call

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        layer = self.shared_layer
        weights = dict(layer.named_parameters()) | dict(layer.named_buffers())
        return self.shared_call(partial(torch.func.functional_call, layer), weights, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        layer = self._modules["shared_layer"]
        return layer if name == "shared_layer" else getattr(layer, name)


def _description(value: Any) -> Hashable:
    """Equal for two things that compute the same, given the same tensors."""
    if isinstance(value, nn.Module):
        own = {name: x for name, x in vars(value).items() if name not in _TRAINING_ONLY}
        for name in ("_parameters", "_buffers"):
            own[name] = {key: _layout(x) for key, x in own[name].items()}
        return _description([type(value), own])
    if isinstance(value, Mapping):
        return _description(list(value.items()))
    if isinstance(value, tuple | list | set | frozenset):
        return type(value), *map(_description, value)
    return repr(value) if isinstance(value, _PLAIN) else id(value)


def _layout(value: Any) -> Any:
    return (value.dtype, *value.shape) if isinstance(value, Tensor) else value


def written_out(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """`nodes`, with a copy of the first layer of its kind in place of each later one."""
    done: list[NodeProto] = []
    entries, layers = {}, {}
    for node in nodes:
        if (key := key_of(node, "Enter")) is not None:
            done += _passed(node.input, node.output)
            entries[key] = len(done), list(node.output)
        elif (key := key_of(node, "Leave")) is not None:
            start, inputs = entries[key]
            layers[key] = inputs, between(done[start:], inputs, node.input[0]), node.input[0]
            done += _passed(node.input, node.output)
        elif (key := key_of(node, "Repeat")) is not None:
            inputs, layer, result = layers[key]
            names = dict(zip(inputs, node.input, strict=True))
            done += copied(layer, names)
            done += _passed([names.get(result, result)], node.output)
        else:
            done.append(node)
    return done


def _passed(inputs: Sequence[str], outputs: Sequence[str]) -> list[NodeProto]:
    return [make_node("Identity", [x], [y]) for x, y in zip(inputs, outputs, strict=True) if y]
