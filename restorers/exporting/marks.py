"""Marks that the tracer leaves in a graph, and the means to copy the nodes between two of them."""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from itertools import count

import torch
from onnx import NodeProto
from torch import Tensor

DOMAIN = "attnzoo"

new_key = count().__next__


def mark(kind: str, key: int, inputs: Sequence[Tensor], like: Sequence[Tensor]) -> Sequence[Tensor]:
    """A node that torch can't see through, whose outputs have the shapes and types of `like`."""
    return torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{kind}",
        inputs,
        {"key": key},
        dtypes=[x.dtype for x in like],
        shapes=[x.shape for x in like],
        version=1,
    )


def key_of(node: NodeProto, kind: str) -> int | None:
    """The key of a mark of this kind, and None for any other node."""
    return node.attribute[0].i if (node.domain, node.op_type) == (DOMAIN, kind) else None


def reads(node: NodeProto) -> Iterator[str]:
    """Its inputs, and those of the nodes in its subgraphs."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from reads(inner)


def needed(nodes: Sequence[NodeProto], results: Iterable[str]) -> list[NodeProto]:
    wanted, found = set(results), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            wanted.update(filter(None, reads(node)))
            found.append(node)
    return found[::-1]


def between(nodes: Sequence[NodeProto], sources: Iterable[str], result: str) -> list[NodeProto]:
    """Those that depend on a source, and on which the result depends."""
    reached, found = set(sources), []
    for node in nodes:
        if not reached.isdisjoint(reads(node)):
            reached.update(filter(None, node.output))
            found.append(node)
    return needed(found, [result])


def copied(nodes: Iterable[NodeProto], names: dict[str, str]) -> list[NodeProto]:
    """Copies that read `names[x]` in place of x. What they write is added to `names`."""
    suffix = f".{new_key()}"

    def rename(node: NodeProto) -> None:
        for graph in (each.g for each in node.attribute if each.HasField("g")):
            for value in graph.input:
                names[value.name] = value.name = value.name + suffix
            for inner in graph.node:
                rename(inner)
            for value in graph.output:
                value.name = names.get(value.name, value.name)
        names.update({name: name + suffix for name in node.output if name})
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        node.ClearField("name")

    copies = [deepcopy(node) for node in nodes]
    for node in copies:
        rename(node)
    return copies
