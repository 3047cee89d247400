"""Work that is traced once and done in steps, so that only one step's tensors exist at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from onnx import NodeProto, TensorProto, numpy_helper
from onnx.helper import make_graph, make_node, make_tensor_value_info
from torch import Tensor

from restorers.exporting.marks import between, copied, key_of, mark, new_key

FLOATS_PER_PIXEL = 128  # in a step's largest tensor, which is then about as large as a layer's maps
MOST_STEPS = 32  # each adds to the time that a runtime takes to load the file
FEW_FLOATS = 2**22  # not worth a second step

Work = Callable[[Tensor], Tensor]


def unrolled(work: Work, steps: int) -> Tensor:
    """`torch.cat([work(step) for step in torch.arange(steps)])`, as that many copies of `work`."""
    return _marked(work, steps, "Unroll", steps) if steps > 1 else work(torch.tensor(0))


def looped(work: Work, steps: int) -> Tensor:
    """The same as a `Loop`, for steps whose number depends on the image.

    OpenVINO keeps a copy of all that each loop reads and writes, which adds up over the layers.
    """
    return _marked(work, steps, "Loop", 0)


def _marked(work: Work, steps: int, kind: str, key: int) -> Tensor:
    limit = torch.scalar_tensor(steps, dtype=torch.int64)
    (step,) = mark("Step", new_key(), [limit], [limit])
    part = work(step)
    whole = part.new_empty(steps * part.shape[0], *part.shape[1:])
    return mark(kind, key, [part, step, limit], [whole])[0]


def written_out(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """`nodes`, with standard operators in place of the marks of `unrolled` and `looped`."""
    done: list[NodeProto] = []
    starts = {}
    for node in nodes:
        steps = key_of(node, "Unroll")
        if key_of(node, "Step") is not None:
            done.append(_constant(node.output[0], 0))
            starts[node.output[0]] = len(done)
        elif steps or key_of(node, "Loop") is not None:
            part, step, _ = node.input
            body = between(done[starts[step] :], [step], part)
            done += _copies(node, body, steps) if steps else _loop(node, body)
        else:
            done.append(node)
    return done


def _copies(node: NodeProto, body: list[NodeProto], steps: int) -> list[NodeProto]:
    (part, step, _), (out,) = node.input, node.output
    parts, nodes = [part], [_constant(f"{out}.flat", [-1])]
    for number in range(1, steps):
        # The step seems to depend on the last part, so that no runtime starts them all at once.
        at = f"{out}.{number}"
        nodes += [
            make_node("Reshape", [parts[-1], f"{out}.flat"], [f"{at}.flat"]),
            make_node("Gather", [f"{at}.flat", step], [f"{at}.value"]),
            make_node("Less", [f"{at}.value"] * 2, [f"{at}.false"]),
            _constant(f"{at}.number", number),
            make_node("Where", [f"{at}.false", step, f"{at}.number"], [f"{at}.step"]),
        ]
        names = {step: f"{at}.step"}
        nodes += copied(body, names)
        parts.append(names[part])
        if number % 4 == 3 and number + 1 < steps:
            # In OpenVINO, each part that waits holds on to a buffer as large as the logits.
            nodes.append(make_node("Concat", parts[-4:], [f"{at}.joined"], axis=0))
            parts[-4:] = [f"{at}.joined"]
    return [*nodes, make_node("Concat", parts, [out], axis=0)]


def _loop(node: NodeProto, body: list[NodeProto]) -> list[NodeProto]:
    (part, step, limit), (out,) = node.input, node.output
    names, value = {step: f"{out}.step"}, make_tensor_value_info
    graph = make_graph(
        [*copied(body, names), make_node("Identity", [f"{out}.go"], [f"{out}.on"])],
        out,
        [value(f"{out}.step", TensorProto.INT64, []), value(f"{out}.go", TensorProto.BOOL, [])],
        [value(f"{out}.on", TensorProto.BOOL, []), value(names[part], TensorProto.FLOAT, None)],
    )
    return [
        _constant(f"{out}.true", True),
        make_node("Loop", [limit, f"{out}.true"], [f"{out}.parts"], body=graph),
        make_node("Shape", [f"{out}.parts"], [f"{out}.rest"], start=2),
        _constant(f"{out}.any", [-1]),
        make_node("Concat", [f"{out}.any", f"{out}.rest"], [f"{out}.shape"], axis=0),
        make_node("Reshape", [f"{out}.parts", f"{out}.shape"], [out]),
    ]


def _constant(name: str, value: Any) -> NodeProto:
    return make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value)))


def take(x: Tensor, index: Tensor) -> Tensor:
    """x[index] as one Gather, where torch would write a GatherND and its reshapes."""
    shape = (*index.shape, *x.shape[1:])
    return torch.onnx.ops.symbolic("Gather", [x, index], dtype=x.dtype, shape=shape, version=1)


def shared_out(total: int, floats_each: int, tokens_each: int = 1) -> Tensor:
    """(steps, items): the numbers below `total` for `unrolled`, with the last repeated to fill up.

    Args:
        total: How many items there are.
        floats_each: The size of the largest tensor that one item needs.
        tokens_each: How many pixels an item stands for.
    """
    steps = min(-(-floats_each // (tokens_each * FLOATS_PER_PIXEL)), MOST_STEPS)
    if isinstance(total, int):  # a fixed size
        steps = min(steps, -(-total * floats_each // FEW_FLOATS))
    size = (total + steps - 1) // steps
    return (torch.arange(steps)[:, None] * size + torch.arange(size)).clamp(max=total - 1)
