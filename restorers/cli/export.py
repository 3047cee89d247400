from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

import restorers
from restorers.cli import options


def export(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A run's folder, a checkpoint or an official file.")
    ],
    output: Annotated[
        str, Option("--out", "--output", "-o", metavar="FILE.onnx", help="The file to write.")
    ],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier file.")] = False,
    blocks: options.Blocks = None,
    as_json: options.Json = False,
) -> None:
    """Write a model as ONNX, for images of any size.

    The file is compared with PyTorch in ONNX Runtime first. It needs the `onnx` extra.
    """
    from restorers.terminal import print_json, print_table

    exported = restorers.export(model, output, overwrite=overwrite, blocks=blocks)
    if as_json:
        print_json(asdict(exported))
    else:
        row = {
            "file": str(exported.path),
            "opset": str(exported.opset),
            "difference from PyTorch": f"{exported.difference:.1e}",
        }
        print_table([row], left=("file",))
