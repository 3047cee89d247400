from typing import Annotated

from typer import Argument, Option

import restorers
from restorers.cli import options


def data(
    names: Annotated[
        list[str] | None, Argument(metavar="[NAME...]", help="Such as Set5 or DIV2K.")
    ] = None,
    mirror: Annotated[
        str | None,
        Option(metavar="URL|DIR", help="Take the archives from here, under the same file names."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Download public datasets into the data root, or list them.

    The root is ATTNZOO_DATA, or else attnzoo in your cache folder. After that, --data NAME works.
    """
    from attnzoo.folders import data_root
    from restorers.data.catalogue import DATASETS
    from restorers.data.datasets import is_here
    from restorers.terminal import note, print_json, print_table

    if names:
        folders = restorers.download(names, mirror=mirror)
        rows = [
            {"set": name, "folder": str(folder), "credit": DATASETS[name].credit}
            for name, folder in folders.items()
        ]
    else:
        rows = [
            {
                "set": name,
                "state": "here"
                if is_here(name)
                else ("by hand" if each.by_hand else "to download"),
                "what": each.summary,
                "credit": each.credit,
            }
            for name, each in DATASETS.items()
        ]
        note(f"The data root is {data_root()}")
    if as_json:
        print_json(rows)
    else:
        print_table(rows, left=rows[0])
