"""`restorers.export`: one ONNX file for every image size, checked before it is written."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim

import attnzoo
from attnzoo.blocks.base import positive
from restorers.configs.fields import Names, Source
from restorers.files import write_atomically
from restorers.models import Restorer
from restorers.models.opening import open_model
from restorers.terminal import note
from restorers.user_blocks import failure_in_user_code

try:
    import onnxruntime
    from onnxscript import ir

    from restorers.exporting import scans
except ModuleNotFoundError as missing:
    raise ValueError(f"export needs {missing.name}: pip install 'attnzoo[onnx]'") from missing

INPUT, OUTPUT = "image", "restored"
TOLERANCE = 1e-3  # a quarter of an 8-bit level: far above rounding, and below a wrong graph

# Nothing is computed at this size. It is large and odd so that the tracer sees no special case,
# and far from the checked ones so that a block that branches on its size is caught.
_TRACED = (2, 1021, 1531)
_CHECKED = ((1, 37, 53), (3, 32, 16))


@dataclass(frozen=True)
class Exported:
    path: Path
    opset: int
    difference: float
    """The largest between ONNX Runtime's images and PyTorch's, on the trial inputs."""


def export(
    model: torch.nn.Module | Source,
    path: Source,
    *,
    size: tuple[int, int] | None = None,
    overwrite: bool = False,
    blocks: Names = None,
) -> Exported:
    """Write a restorer as ONNX, for any batch and image size, if ONNX Runtime agrees with it.

    Args:
        model: A restorer, or anything that `load` opens.
        path: The .onnx file.
        size: The (height, width) of the one image that the file takes instead, as for TensorRT.
        overwrite: Whether to replace an earlier one.
        blocks: As for `load`.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise ValueError(f"the output must be a file whose name ends in .onnx, not {path}")
    if path.exists() and not overwrite:
        raise ValueError(f"{path} exists: pass --overwrite to replace it")
    if size is not None:
        if not isinstance(size, tuple | list) or len(size) != 2:
            raise ValueError(f"size must be (height, width), not {size!r}")
        size = positive("the height", size[0]), positive("the width", size[1])
    opened = open_model(model, blocks=blocks, default_scale=1)
    net = opened.to(torch.device("cpu"), copy=True).net.eval()
    if not isinstance(net, Restorer):
        raise ValueError(
            f"can't export a {type(net).__name__}: it is not from restorers.build or restorers.load"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    note("Exporting, which takes a few seconds for each layer")
    with torch.no_grad():
        content = _translated(net, size)
        difference = _checked(content, net, size)
    write_atomically(path, content)
    return Exported(path, scans.OPSET, difference)


def _translated(net: Restorer, size: tuple[int, int] | None) -> bytes:
    batch, *sides = (1, *size) if size else _TRACED
    image = torch.empty(batch, net.in_channels, *sides)
    dynamic = None if size else dict.fromkeys((0, 2, 3), Dim.DYNAMIC)
    try:
        with _quiet(), attnzoo.use_backend("portable"), scans.attention_as_scans():
            traced = torch.export.export(net, (image,), dynamic_shapes=(dynamic,), strict=False)
            _refuse_adaptive_pooling(traced.graph)
            program: Any = torch.onnx.export(
                traced,
                input_names=[INPUT],
                output_names=[OUTPUT],
                opset_version=scans.OPSET,
                custom_translation_table=scans.TRANSLATIONS,
                verbose=False,
            )
    except Exception as error:
        raise ValueError(f"the model can't be exported for every size: {_cause(error)}") from error
    graph, times = program.model.graph, f"{net.scale}*" * (net.scale > 1)
    if size is None:
        graph.inputs[0].shape = ir.Shape(["batch", net.in_channels, "height", "width"])
        graph.outputs[0].shape = ir.Shape(
            ["batch", net.out_channels, f"{times}height", f"{times}width"]
        )
    # Each node remembers the source lines that made it, with the user's paths.
    ir.passes.common.ClearMetadataAndDocStringPass()(program.model)
    program.model.metadata_props.update(scale=str(net.scale))
    return program.model_proto.SerializeToString()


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


def _checked(content: bytes, net: Restorer, size: tuple[int, int] | None) -> float:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # a failure comes as an exception too
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    generator, differences = torch.Generator().manual_seed(0), []
    for batch, height, width in [(1, *size)] if size else _CHECKED:
        image = torch.rand(batch, net.in_channels, height, width, generator=generator)
        wanted = net(image)
        if not wanted.isfinite().all():
            raise FloatingPointError("the model's output is not finite")
        try:
            found = torch.from_numpy(session.run(None, {INPUT: image.numpy()})[0])
            differences.append((found - wanted).abs().max().item())
        except Exception as error:
            raise ValueError(
                f"the exported model fails at {width}×{height}: {_cause(error)}"
            ) from error
        if not differences[-1] <= TOLERANCE * max(1, wanted.abs().max().item()):
            raise ValueError(
                f"the exported model differs from PyTorch by {differences[-1]:.2g} at "
                f"{width}×{height}. Does a block branch on its map's size, or draw random numbers?"
            )
    return max(differences)


def _cause(error: BaseException) -> str:
    if in_block := failure_in_user_code(error):
        return in_block.partition("\n")[0]
    while error.__cause__:
        error = error.__cause__
    return " ".join(str(error).split())[:300]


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
