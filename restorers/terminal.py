"""Results go to standard output; notes and progress bars to standard error."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

Item = TypeVar("Item")

# Labels and paths are the user's, so nothing is read as markup.
_AS_TEXT: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
_errors = Console(stderr=True, **_AS_TEXT)


def note(message: str) -> None:
    _errors.print(message, soft_wrap=True)


@contextmanager
def quiet(silent: bool = True) -> Iterator[None]:
    """No notes and no bars, for a process whose main process says the same."""
    before, _errors.quiet = _errors.quiet, silent
    try:
        yield
    finally:
        _errors.quiet = before


def progress_bars() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=_errors,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        disable=_errors.quiet or not _errors.is_terminal,
    )


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    with progress_bars() as bars:
        yield from bars.track(items, total, description=description)


def report_progress(message: str) -> None:
    """What a log file gets in place of the bars."""
    if not _errors.is_terminal:
        note(message)


def print_table(rows: Sequence[dict[str, str]], left: Iterable[str] = ()) -> None:
    """Print at full width, since a cut figure misleads. Columns not in `left` align right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in rows[0]:
        table.add_column(header, justify="left" if header in left else "right")
    for row in rows:
        table.add_row(*row.values())
    Console(width=10_000, **_AS_TEXT).print(table)


def print_json(value: Any) -> None:
    """JSON has no NaN or infinity, so they become null."""
    finite = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    print(json.dumps(finite, indent=2))


def short_count(count: float) -> str:
    """1234567 as '1.235 M'."""
    for unit, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= size:
            return f"{count / size:.4g} {unit}"
    return f"{count:.0f}"
