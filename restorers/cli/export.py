from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

import restorers
from restorers.cli import options
from restorers.cli.profile import height_and_width


def export(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A run's folder, a checkpoint or a file of weights.")
    ],
    output: Annotated[
        str,
        Option(
            "--out",
            "--output",
            "-o",
            metavar="FILE",
            help="The .pth, .safetensors or .onnx to write.",
        ),
    ],
    size: Annotated[
        str | None,
        Option(metavar="HxW", help="ONNX for one image of this size, as TensorRT prefers."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier file.")] = False,
    blocks: options.Blocks = None,
    as_json: options.Json = False,
) -> None:
    """Write a model for other programs. Its image is checked first.

    .pth and .safetensors have the original layout, for spandrel, chaiNNer, ComfyUI and BasicSR.
    ONNX needs the `onnx` extra.
    """
    from restorers.terminal import print_json, print_table

    shape = None if size is None else height_and_width(size)
    exported = restorers.export(model, output, size=shape, overwrite=overwrite, blocks=blocks)
    record = asdict(exported)
    if as_json:
        print_json(record)
    else:
        row = {"file": str(exported.path)}
        row |= {key: str(record[key]) for key in ("architecture", "opset") if key in record}
        print_table([row | {"difference from PyTorch": f"{exported.difference:.1e}"}], ("file",))
