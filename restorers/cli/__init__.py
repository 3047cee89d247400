"""The `attnzoo` command. Each command imports torch only once it runs, so `--help` is quick."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import typer
from typer.core import TyperCommand

from restorers.cli import (
    ablate,
    data,
    diagnose,
    doctor,
    eval,
    export,
    list,
    process,
    profile,
    restore,
    train,
)


class _Command(TyperCommand):
    def invoke(self, ctx: Any) -> Any:
        if ctx.obj and self.callback:  # the process is ours, and the options are sound
            process.keep_freed_memory()
            process.import_without_collecting(self.callback.__name__)
        return super().invoke(ctx)


app = typer.Typer(
    help="Fast, interchangeable attention blocks for image restoration.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("ablate", cls=_Command)(ablate.ablate)
app.command("train", cls=_Command)(train.train)
app.command("eval", cls=_Command)(eval.evaluate)
app.command("restore", cls=_Command)(restore.restore)
app.command("export", cls=_Command)(export.export)
app.command("data", cls=_Command)(data.data)
app.command("list", cls=_Command)(list.list_all)
app.command("profile", cls=_Command)(profile.profile)
app.command("diagnose", cls=_Command)(diagnose.diagnose)
app.command("doctor", cls=_Command)(doctor.doctor)


def main(arguments: Sequence[str] | None = None) -> None:
    """A user's mistake ends in one line on standard error; ATTNZOO_DEBUG=1 shows its traceback."""
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")  # a damaged file gets our message alone
    warnings.filterwarnings("ignore", module="PIL")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal's encoding has ± and ×
    # Windows' shells leave *.png as it is, and Typer expands it only if it reads sys.argv itself.
    words = arguments if (sys.argv[1:] if arguments is None else arguments) else ["--help"]
    try:
        status = app(words, prog_name="attnzoo", standalone_mode=False, obj=arguments is None)
    except Exception as error:
        cause = _cause(error)
        if cause is None or os.environ.get("ATTNZOO_DEBUG"):
            raise
        print("error:", " ".join(cause.split()), file=sys.stderr)
        status = getattr(error, "exit_code", 1)
    sys.exit(status or 0)


def _cause(error: Exception) -> str | None:
    """What to tell the user, or None if the fault looks like ours."""
    if hasattr(error, "format_message"):  # the parser's errors
        return error.format_message()
    from attnzoo.devices import is_out_of_memory
    from restorers.user_blocks import failure_in_user_code

    if is_out_of_memory(error):
        return (
            "out of memory: use a smaller batch_size, patch_size, input or model; "
            "in training, `accumulate` or `recompute`"
        )
    if in_block := failure_in_user_code(error):
        return in_block
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    refused = isinstance(error, RuntimeError) and "backend can't run" in str(error)
    return str(error) if refused or isinstance(error, ValueError | FloatingPointError) else None
