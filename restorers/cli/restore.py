from dataclasses import asdict
from typing import Annotated

from typer import Argument, Context, Option

import restorers
from restorers.cli import options


def restore(
    context: Context,
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Images, or folders of them.")],
    output: Annotated[
        str, Option("--out", "--output", "-o", metavar="OUTPUT", help="A folder, or one file.")
    ],
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="MODEL",
            help="A file of weights, a run's folder, a shipped model such as tea-tiny-denoise, "
            "or bicubic.  [default: tea-tiny-x2, or tea-tiny-x4 with --scale 4]",
        ),
    ] = None,
    scale: Annotated[
        float | None, Option(metavar="N", help="Such as 4 or 1.5.  [default: the model's own]")
    ] = None,
    self_ensemble: options.SelfEnsemble = False,
    right: Annotated[
        str | None, Option(metavar="INPUT", help="The right views, for a dual-pixel model.")
    ] = None,
    format: Annotated[
        str | None, Option(metavar="NAME", help="Such as png.  [default: each input's own]")
    ] = None,
    compare: Annotated[
        bool, Option("--compare", help="Also write a before-and-after picture.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier results.")] = False,
    skip_existing: Annotated[
        bool, Option("--skip-existing", help="Do only the images that have no result yet.")
    ] = False,
    tile: Annotated[
        int | None, Option(metavar="N", help="A tile's longest side.  [default: what fits]")
    ] = None,
    overlap: Annotated[
        int | None, Option(metavar="N", help="Pixels that neighbouring tiles share.")
    ] = None,
    float32: Annotated[bool, Option("--float32", help="No bfloat16 on a GPU.")] = False,
    blocks: options.Blocks = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Restore photos of any size.

    Depth, alpha, colours and printed size are kept, and large images are tiled. Nothing is
    overwritten unasked.
    """
    from restorers.restoring.runner import IncompleteRestoration
    from restorers.terminal import note, print_json, print_table

    incomplete = None
    try:
        result = restorers.restore(**options.passed_on(context))
    except IncompleteRestoration as error:
        result, incomplete = error.result, error
    if as_json:
        failed = [{"input": path, "error": why} for path, why in result.failed.items()]
        print_json(asdict(result) | {"failed": failed})
    elif result.restored:
        rows = [
            {
                "input": str(each.input),
                "output": str(each.output),
                "size": f"{each.width}×{each.height}",
                "tiles": str(each.tiles),
            }
            for each in result.restored
        ]
        print_table(rows, left=("input", "output"))
    if result.skipped:
        note(f"Skipped, since their results exist: {len(result.skipped)}")
    if incomplete:
        raise incomplete
