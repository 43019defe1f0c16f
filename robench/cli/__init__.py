"""The command line: one module per command, which parses, calls the API and renders."""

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
from robench.cli.groups import Command, GroupedCommands, GroupedOptions
from robench.cli.output import spell_out_symbols
from robench.cli.reports import guarding_reports
from robench.cli.signals import stopping_cleanly
from robench.errors import InputError, OutputError, first_line
from robench.runtime.allocator import keep_freed_memory

BAD_INPUT, OTHER_FAILURE = 2, 4

app = typer.Typer(
    cls=GroupedCommands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
COMMANDS: dict[str, list[Command]] = {
    "Evaluate robustness": [attack.attack, transfer_matrix.transfer_matrix, run.run, leaderboard.leaderboard],
    "Analyse attacks": [detect.detect, spectrum.spectrum, explain.explain],
    "Train and manage models": [train.train, train.recipes],
}
for section, commands in COMMANDS.items():
    for command in commands:
        app.command(cls=GroupedOptions, rich_help_panel=section)(command)
app.add_typer(models.app, name="models", rich_help_panel="Train and manage models")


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
    """Measure the adversarial robustness of image classifiers."""


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        # Garbage collections during imports, and again on exit, would take a third of a short command.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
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


def _fail(message: str, status: int) -> NoReturn:
    if os.environ.get("ROBENCH_DEBUG"):
        traceback.print_exc()
    print(f"error: {progress.printable(message)}", file=sys.stderr)
    sys.exit(status)
