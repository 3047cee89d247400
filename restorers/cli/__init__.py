"""The `attnzoo` command. Each command imports torch only once it runs, so `--help` is quick."""

import io
import os
import sys
import warnings
from collections.abc import Sequence

import typer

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

app = typer.Typer(
    help="Fast, interchangeable attention blocks for image restoration.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("ablate")(ablate.ablate)
app.command("train")(train.train)
app.command("eval")(eval.evaluate)
app.command("restore")(restore.restore)
app.command("export")(export.export)
app.command("data")(data.data)
app.command("list")(list.list_all)
app.command("profile")(profile.profile)
app.command("diagnose")(diagnose.diagnose)
app.command("doctor")(doctor.doctor)


def main(arguments: Sequence[str] | None = None) -> None:
    """A user's mistake ends in one line on standard error; ATTNZOO_DEBUG=1 shows its traceback."""
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")  # a damaged file gets our message alone
    warnings.filterwarnings("ignore", module="PIL")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal's encoding has ± and ×
    if arguments is None:  # the process is ours
        arguments = sys.argv[1:]
        process.collect_less()
        process.keep_freed_memory()
    try:
        status = app([*arguments] or ["--help"], prog_name="attnzoo", standalone_mode=False)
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
    from restorers.devices import is_out_of_memory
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
