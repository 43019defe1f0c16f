"""The command line: one module a command, each of which parses, calls the API and renders."""

import atexit
import errno
import gc
import os
import sys
import traceback
from typing import Annotated, NoReturn

import typer

from robench import __version__, progress
from robench.cli import attack, detect, explain, leaderboard, models, run, spectrum, train, transfer_matrix
from robench.cli.output import spell_out_symbols
from robench.cli.reports import guarding_reports
from robench.cli.signals import stopping_cleanly
from robench.errors import InputError, OutputError, first_line
from robench.runtime.allocator import keep_freed_memory

BAD_INPUT, OTHER_FAILURE = 2, 4

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command()(attack.attack)
app.command()(run.run)
app.command()(transfer_matrix.transfer_matrix)
app.command()(detect.detect)
app.command()(spectrum.spectrum)
app.command()(explain.explain)
app.command()(leaderboard.leaderboard)
app.command()(train.train)
app.command()(train.recipes)
app.add_typer(models.app, name="models")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"robench {__version__}")
        raise typer.Exit


@app.callback()
def robench(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Says how robust an image classifier really is."""


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        _spare_the_collector()
        keep_freed_memory()
    spell_out_symbols()
    try:
        with progress.shown(), stopping_cleanly(), guarding_reports(sys.argv[1:] if arguments is None else arguments):
            app(arguments, prog_name="robench")
    except InputError as error:
        _fail(str(error), BAD_INPUT)
    except OutputError as error:
        _fail(str(error), OTHER_FAILURE)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            _fail(f"cannot write {error.filename or 'a file'}: {error.strerror}", OTHER_FAILURE)
        _fail(f"{first_line(error)} (ROBENCH_DEBUG=1 shows where)", OTHER_FAILURE)


def _spare_the_collector() -> None:
    """Searching the libraries for garbage as they load, and again on exit, would take a third of a short command."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _fail(message: str, status: int) -> NoReturn:
    if os.environ.get("ROBENCH_DEBUG"):
        traceback.print_exc()
    print(f"error: {progress.printable(message)}", file=sys.stderr)
    sys.exit(status)
