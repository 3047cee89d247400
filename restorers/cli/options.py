"""Options that several commands share, and the small languages of `--set` and `--row`."""

from collections.abc import Iterable
from typing import Annotated, Any

from typer import Argument, Context, Option

Config = Annotated[
    str | None,
    Argument(metavar="CONFIG", help="A YAML file, or a recipe from `attnzoo list`."),
]
Out = Annotated[
    str | None,
    Option("--out", "-o", metavar="DIR", help="Where runs go.  [default: runs/<config's name>]"),
]
Data = Annotated[
    list[str] | None,
    Option(metavar="DIR", help="To train on: a folder, or a dataset in ATTNZOO_DATA. Repeatable."),
]
TestData = Annotated[list[str] | None, Option(metavar="DIR", help="Test images. Repeatable.")]
Steps = Annotated[int | None, Option(metavar="N", help="Training steps.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any config key, as in model.dim=48. Repeatable."),
]
Redo = Annotated[
    list[str] | None,
    Option(metavar="LABEL", help="Train this again, and keep the old run. Repeatable."),
]
Blocks = Annotated[
    list[str] | None,
    Option("--block", metavar="FILE.py:CLASS", help="Your own block, if the checkpoint uses one."),
]
Device = Annotated[
    str | None,
    Option(metavar="NAME", help="cpu, cuda or cuda:N.  [default: the GPU if there is one]"),
]
PresetScale = Annotated[int | None, Option(metavar="N", help="A preset's scale.")]
PresetBlock = Annotated[str | None, Option(metavar="BLOCK", help="A preset's block.")]
SelfEnsemble = Annotated[
    bool, Option("--self-ensemble", help="Average over the eight rotations and flips.")
]
Json = Annotated[bool, Option("--json", help="Print JSON in place of the table.")]


def passed_on(context: Context, *kept: str) -> dict[str, Any]:
    """A command's options, for the function of the API that takes them by the same names."""
    return {key: value for key, value in context.params.items() if key not in (*kept, "as_json")}


def settings(assignments: Iterable[str] | None, **flags: Any) -> dict[str, Any]:
    """`--set` assignments, with values read as YAML, then the flags that were given."""
    values = dict(map(_assigned, assignments or ()))
    return values | {key: value for key, value in flags.items() if value is not None}


_FLAGS = {"config", "out", "redo", "device", "extra_rows", "size", "backend", "blocks"}


def _check_key(key: str) -> str:
    if key in _FLAGS:
        raise ValueError(f"{key} is no config key: see --help for its flag")
    return key


def _assigned(assignment: str) -> tuple[str, Any]:
    from restorers.configs.parsing import parse_yaml

    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not (key and equals):
        raise ValueError(f"expected KEY=VALUE, but got {assignment!r}")
    return _check_key(key), parse_yaml(text, f"the value of {key}", key=key)


def block(text: str) -> dict[str, Any]:
    """`window:window_size=16,shift=0` as a mapping. The name may be `my_file.py:MyBlock`."""
    from restorers.configs.options import with_options

    name, options = with_options(text.strip())
    if not name:
        raise ValueError("a block's name is empty")
    if "name" in options:
        raise ValueError(f"name is given twice in {text!r}")
    return {"name": name} | {_check_key(key): value for key, value in options.items()}


def rows(texts: Iterable[str] | None) -> dict[str, Any]:
    found = {}
    for text in texts or ():
        label, _, rest = text.partition("=")
        if not rest or ":" in label:
            raise ValueError(f"write --row as LABEL=BLOCK[:OPTION=VALUE,...], not {text!r}")
        if label in found:
            raise ValueError(f"two --row options have the label {label!r}")
        found[label] = block(rest)
    return found
