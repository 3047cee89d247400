import re
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

import restorers
from restorers.cli import options


def profile(
    names: Annotated[
        list[str],
        Argument(metavar="NAME...", help="Blocks, presets, checkpoints or my_file.py:MyBlock."),
    ],
    size: Annotated[str, Option(metavar="N|HxW", help="The input's size in pixels.")] = "64",
    dim: Annotated[
        int | None, Option(metavar="N", help="Channels.  [default: 180, or the preset's]")
    ] = None,
    scale: options.PresetScale = None,
    attention: options.PresetBlock = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Any other option. Repeatable."),
    ] = None,
    backend: Annotated[
        str | None, Option(metavar="NAME", help="One from `doctor`.  [default: the fastest]")
    ] = None,
    blocks: options.Blocks = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Measure parameters, MACs, latency and peak memory.

    A block or preset can carry its own options, as in window:window_size=16.
    """
    from restorers.terminal import print_json, print_table, short_count, track

    shared = options.settings(
        assignments, dim=dim, scale=scale, attention=attention and options.block(attention)
    )
    shape, costs = height_and_width(size), []
    for name in track(names, "measuring"):
        own = shared | options.block(name)
        if "model" in own:
            raise ValueError("model is no option of profile: give it as NAME")
        cost = restorers.profile(
            own.pop("name"), size=shape, backend=backend, blocks=blocks, device=device, **own
        )
        costs.append({"name": name, **asdict(cost)})
    if as_json:
        print_json(costs)
        return
    conditions = ("backend", "dtype", "mode", "input_size", "device")
    rows = [
        {
            "name": cost["name"],
            "params": f"{cost['params']:,}",
            "MACs": short_count(cost["macs"]),
            "ms": f"{cost['latency_ms']:.2f}",
            "MB": f"{cost['peak_memory_mb']:.1f}",
            **{key: cost[key] for key in conditions},
        }
        for cost in costs
    ]
    print_table(rows, left=("name", *conditions))


def height_and_width(size: str) -> tuple[int, int]:
    sides = re.fullmatch(r"(\d+)(?:[x×,](\d+))?", size.strip().lower())
    if sides is None:
        raise ValueError(f"write --size as 64 or as 48x64, not {size!r}")
    return int(sides[1]), int(sides[2] or sides[1])
