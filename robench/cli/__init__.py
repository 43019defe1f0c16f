"""The command line: one module per command, which parses, calls the API and renders."""

import atexit
import errno
import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, NoReturn

import typer

from robench import __version__, progress
from robench.cli import attack, corruptions, detect, explain, leaderboard, models, run, spectrum, train, transfer_matrix
from robench.cli.options import Command, GroupedCommands, GroupedOptions
from robench.cli.output import spell_out_symbols
from robench.cli.reports import guarding_reports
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
    "Evaluate robustness": [
        attack.attack,
        corruptions.corruptions,
        transfer_matrix.transfer_matrix,
        run.run,
        leaderboard.leaderboard,
    ],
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
        atexit.register(_skip_last_collection)
        keep_freed_memory()
        os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")  # torch reads it as it is imported
    spell_out_symbols()
    try:
        with progress.shown(), _stopping_cleanly(), guarding_reports(sys.argv[1:] if arguments is None else arguments):
            app(arguments, prog_name="robench")
    except InputError as error:
        _fail(". ".join([str(error), *getattr(error, "__notes__", ())]), BAD_INPUT)
    except OutputError as error:
        _fail(str(error), OTHER_FAILURE)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            _fail(f"cannot write {error.filename or 'a file'}: {error.strerror}", OTHER_FAILURE)
        _fail(f"{first_line(error)} (ROBENCH_DEBUG=1 shows where)", OTHER_FAILURE)


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # which would list its uncollected objects as leaks
        gc.freeze()


def _fail(message: str, status: int) -> NoReturn:
    if os.environ.get("ROBENCH_DEBUG"):
        traceback.print_exc()
    print(f"error: {progress.printable(message)}", file=sys.stderr)
    sys.exit(status)


class Stopped(BaseException):
    """Not a KeyboardInterrupt, which typer would turn into a silent exit."""


def _stop(number: int, frame: object) -> NoReturn:
    raise Stopped(signal.Signals(number))


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Ctrl-C and SIGTERM both unwind the stack, so that scratch files and workers go, and end with one line."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    heeded = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, _stop) for number in heeded}
    try:
        yield
    except Stopped as stopped:
        (number,) = stopped.args
        print(f"Stopped by {number.name}.", *getattr(stopped, "__notes__", ()), file=sys.stderr)
        sys.exit(128 + number)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
