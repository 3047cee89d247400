"""From a restorer to an ONNX model of standard operators."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from onnx.helper import make_graph, make_model, make_opsetid, make_tensor_value_info
from onnxscript import ir
from onnxscript import opset18 as op
from torch import nn
from torch.export import Dim

import attnzoo
from restorers.exporting import repeats, steps
from restorers.exporting.kernels import exported_kernels
from restorers.exporting.marks import needed, reads
from restorers.models import Restorer
from restorers.models.tying import untied

INPUT, OUTPUT = "image", "restored"
OPSET, IR_VERSION = op.version, 8

# Nothing is computed at this size. It is large and odd so that the tracer sees no special case,
# and far from the checked ones so that a block that branches on its size is caught.
_TRACED = (2, 1021, 1531)


def translated(net: Restorer, size: tuple[int, int] | None) -> onnx.ModelProto:
    """For one image of this size, or for any batch and size. It may change `net`."""
    with _quiet():
        program: Any = torch.onnx.export(
            _traced(_with_dense_weights(net), size),
            input_names=[INPUT],
            output_names=[OUTPUT],
            opset_version=OPSET,
            custom_translation_table={torch.ops.aten.logaddexp.default: _logaddexp},
            verbose=False,
        )
    # Each node remembers the source lines that made it, with the user's paths.
    ir.passes.common.ClearMetadataAndDocStringPass()(program.model)
    marked = program.model_proto.graph
    nodes = needed(repeats.written_out(steps.written_out(marked.node)), [OUTPUT])
    used = {name for node in nodes for name in reads(node)}
    weights = [each for each in marked.initializer if each.name in used]
    inputs, outputs = _ends(net, size)
    graph = make_graph(nodes, "restorer", inputs, outputs, weights)
    opsets = [make_opsetid("", OPSET)]
    model = make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="attnzoo")
    onnx.helper.set_model_props(model, {"scale": str(net.scale)})
    return model


def _logaddexp(x: Any, y: Any) -> Any:
    """Torch writes log(exp(x) + exp(y)), which overflows above 88."""
    larger = op.Max(x, y)
    return op.Add(larger, op.Softplus(op.Sub(op.Min(x, y), larger)))


def _with_dense_weights(net: Restorer) -> Restorer:
    """Else the graph would spread out the equivariant restorer's tied ones for every image."""
    dense = untied(net)
    for module in dense.modules():
        vars(module).pop("tied_layout", None)
        for name, weight in list(module.named_parameters(recurse=False)):
            if not isinstance(weight, nn.Parameter):
                module.register_parameter(name, nn.Parameter(weight))
    return dense


def _traced(net: Restorer, size: tuple[int, int] | None) -> torch.export.ExportedProgram:
    batch, *sides = (1, *size) if size else _TRACED
    image = torch.empty(batch, net.in_channels, *sides)
    dynamic = None if size else dict.fromkeys((0, 2, 3), Dim.DYNAMIC)
    calls = repeats.Repeats()
    calls.share_layers(net)
    with attnzoo.use_backend("portable"), exported_kernels(calls):
        traced = torch.export.export(net, (image,), dynamic_shapes=(dynamic,), strict=False)
    _refuse_adaptive_pooling(traced.graph)
    return traced


def _ends(net: Restorer, size: tuple[int, int] | None) -> Iterator[list[onnx.ValueInfoProto]]:
    for name, channels, scale in (INPUT, net.in_channels, 1), (OUTPUT, net.out_channels, net.scale):
        times = f"{scale}*" * (scale > 1)
        shape: list[int | str] = ["batch", channels, f"{times}height", f"{times}width"]
        if size:
            shape = [1, channels, size[0] * scale, size[1] * scale]
        yield [make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]


def _refuse_adaptive_pooling(graph: torch.fx.Graph) -> None:
    """Torch would unroll it for the traced size: a node for each pixel of a cell, without end."""
    pool = torch.ops.aten.adaptive_avg_pool2d.default
    for node in graph.find_nodes(op="call_function", target=pool):
        source: Any = node.args[0]
        fixed = all(isinstance(side, int) for side in source.meta["val"].shape[-2:])
        if not fixed and node.args[1] != [1, 1]:
            raise ValueError(
                "adaptive_avg_pool2d freezes its cells: use attnzoo.ops.average_pool, or a mean"
            )


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, about which a user can do nothing."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
