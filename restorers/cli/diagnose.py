import inspect
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

import restorers
from restorers.cli import options

if TYPE_CHECKING:
    from restorers.diagnostics.runner import Diagnosis


def diagnose(
    context: Context,
    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="A run's folder, a checkpoint, a shipped model, a preset, a block or "
            "my_file.py:MyBlock.",
        ),
    ],
    out: Annotated[
        str | None, Option("--out", "-o", metavar="DIR", help="Draw the pictures into this folder.")
    ] = None,
    only: Annotated[
        str | None, Option(metavar="A,B", help="Some of equivariance, ntk and srga.")
    ] = None,
    size: Annotated[int, Option(metavar="N", help="The input's side in pixels.")] = 96,
    shifts: Annotated[
        int | None,
        Option(metavar="N", help="The heat map's largest shift.  [default: 8; 16 for a block]"),
    ] = None,
    image: Annotated[
        str | None, Option(metavar="FILE", help="Draw dependence and offsets on its middle.")
    ] = None,
    pixel: Annotated[
        str | None, Option(metavar="ROW,COLUMN", help="Whose dependence is drawn.")
    ] = None,
    layer: Annotated[
        str | None, Option(metavar="NAME", help="SRGA reads its input.  [default: the upsampler]")
    ] = None,
    patches: Annotated[int, Option(metavar="N", help="SRGA's patches.")] = 800,
    patch_size: Annotated[int, Option(metavar="N", help="Their side in pixels.")] = 16,
    sigma: Annotated[
        float | None, Option(metavar="N", help="The inputs' noise.  [default: as in training]")
    ] = None,
    float64: Annotated[bool, Option("--float64", help="Tell exact from nearly exact.")] = False,
    scale: options.PresetScale = None,
    attention: options.PresetBlock = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Any other option of a preset or block."),
    ] = None,
    blocks: options.Blocks = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Measure equivariance, the NTK's condition number and SRGA, and draw pictures.

    A block or preset can carry its own options, as in tea:pool=slots.
    """
    from restorers.terminal import note, print_json, print_table

    place = None if pixel is None else re.fullmatch(r"\s*(\d+)\s*,\s*(\d+)\s*", pixel)
    if pixel is not None and place is None:
        raise ValueError(f"write --pixel as ROW,COLUMN, such as 40,52, not {pixel!r}")
    own = {"name": model} if model and Path(model).exists() else options.block(model)
    name = own.pop("name")
    own |= options.settings(
        assignments, scale=scale, attention=attention and options.block(attention)
    )
    for key in own.keys() & inspect.signature(restorers.diagnose).parameters.keys():
        raise ValueError(f"{key} is no option of a preset or block: see --help for the flags")
    flags = options.passed_on(context, "model", "scale", "attention", "assignments")
    flags["pixel"] = place and (int(place[1]), int(place[2]))
    result = restorers.diagnose(name, **flags, **own)
    if as_json:
        print_json(asdict(result))
        return
    print_table(_rows(result), left=("measure", "detail"))
    for line in (*result.notes, *(f"Wrote {path}" for path in result.pictures)):
        note(line)


def _rows(result: "Diagnosis") -> list[dict[str, str]]:
    rows = []
    for kind, of_output in result.errors_of_output.items():
        name, error = "rotation" if kind == "turn" else kind, getattr(result, f"{kind}_error")
        rows.append((f"{name} error", f"{error:.1e}", f"{of_output:.1e} of the output"))
    if result.ntk is not None:
        rows.append(("NTK condition number", f"{result.ntk:.3g}", ""))
    if result.srga is not None:
        tests = ", ".join(f"{test} {value:.3f}" for test, value in result.srga_by_test.items())
        rows.append(("SRGA", f"{result.srga:.3f}", tests))
    return [dict(zip(("measure", "value", "detail"), row, strict=True)) for row in rows]
