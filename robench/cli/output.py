"""Where a command's result goes."""

import codecs
import io
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import typer

from robench import progress
from robench.errors import InputError, OutputError, writing
from robench.files import PathLike, check_writable, write_text
from robench.render import formats, plots
from robench.render.table import Table
from robench.render.views import View, illustrated

if TYPE_CHECKING:
    from robench.results.gates import Gates

SPELT_OUT = {"ε": "eps", "∞": "inf", "α": "alpha", "β": "beta", "≥": ">=", "±": "+-", "×": "x", "−": "-", "–": "-"}


def spell_out_symbols() -> None:
    """For standard streams that cannot encode them, such as a pipe on Windows."""
    codecs.register_error("spell_out", _spell_out)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="spell_out")


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    symbol = error.object[error.start]
    return SPELT_OUT.get(symbol, ascii(symbol)[1:-1]), error.start + 1


def _print_as_saved(text: str, stream: TextIO) -> None:
    """In UTF-8, so that a redirected result is the file that --output would write."""
    if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
        stream.reconfigure(encoding="utf-8", errors=stream.errors)
    stream.write(text)


class Destination:
    """Made before the work starts, so that a bad format or path costs nothing. `guarding_reports` guards the paths."""

    def __init__(self, form: str | None, output: Path | None, plot: Path | None = None, submits: bool = False) -> None:
        if output and output.suffix.lower() in plots.PLOT_SUFFIXES:
            raise InputError(f"--output writes text: for a plot use --plot {output}")
        self.form = formats.choose_format(form, output, submits)
        self.output = output and check_writable(output)
        if plot and plot.suffix.lower() not in plots.PLOT_SUFFIXES:
            raise InputError(f"--plot {plot}: the name must end in {', '.join(plots.PLOT_SUFFIXES)}")
        self.plot = plot and check_writable(plot)

    def emit(
        self, records: formats.Records, tables: Sequence[Table], draw: Callable[[], plots.Figure] | None = None
    ) -> None:
        self.show(View(records, tables, draw))

    def show(self, view: View) -> None:
        if self.output or self.form != "table":
            self.write(view.text(self.form))
        elif sys.stdout.isatty():
            from robench.render.terminal import show

            show(view.tables)
        else:
            sys.stdout.write("\n".join(formats.plain(table, formats.as_printed) for table in view.tables))
        if self.plot and view.draw:
            with writing(self.plot):
                plots.save_figure(view.draw(), self.plot)

    def write(self, text: str) -> None:
        if self.output:
            write_or_print(self.output, text)
        else:
            _print_as_saved(text, sys.stdout)

    def emit_illustrated(
        self, records: formats.Records, tables: Sequence[Table], draw: Callable[[], plots.Figure]
    ) -> None:
        """As `emit`, but the HTML page includes the plot."""
        self.show(illustrated(records, tables, draw))


def exit_by_gates(gates: "Gates") -> None:
    """Those of --fail-under."""
    from robench.render.labels import radius_text
    from robench.results.gates import Outcome, overall

    for row, gate in gates:
        if gate.outcome is not Outcome.PASSED:
            threat = "under corruptions" if row.corruptions else f"at ε = {radius_text(row)}"
            progress.say(f"Gate {gate.outcome}: {row.model} {threat}: {gate.reason}.")
    if gates:
        raise typer.Exit(overall(gate.outcome for _, gate in gates).exit_status)


def own_stream(path: PathLike) -> TextIO | None:
    """The standard stream behind a name such as /dev/stdout. It may be a log, so it is appended to, not replaced."""
    for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
        with suppress(OSError, ValueError):
            if os.path.samestat(Path(path).stat(), os.fstat(descriptor)):
                return stream
    return None


def write_or_print(path: Path, text: str) -> None:
    """A disk that has filled up during the run must not cost its result."""
    if stream := own_stream(path):
        _print_as_saved(text, stream)
        return
    try:
        write_text(path, text)
    except OSError as error:
        _print_as_saved(text, sys.stdout)
        raise OutputError(f"cannot write {path}: {error.strerror}, so it went to standard output") from error
    except InputError as refusal:
        _print_as_saved(text, sys.stdout)
        raise OutputError(f"{refusal}. It went to standard output") from refusal
