"""Where a command's result goes."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from robench.errors import OutputError
from robench.files import check_writable, write_text
from robench.render import formats, plots
from robench.render.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pydantic import BaseModel


class Destination:
    """Made before the work starts, so that a bad format or path costs nothing."""

    def __init__(self, form: str | None, output: Path | None, plot: Path | None = None) -> None:
        self.form = formats.choose_format(form, output)
        self.output = output and check_writable(output)
        self.plot = plot and plots.check_plot_path(plot)

    def emit(
        self,
        records: Sequence["BaseModel"],
        tables: Sequence[Table],
        draw: Callable[[], "Figure"] | None = None,
        page: Callable[[], str] | None = None,
    ) -> None:
        """`page` makes the HTML, if that is to hold more than the tables."""

        def text() -> str:
            return page() if page and self.form == "html" else formats.render(records, tables, self.form)

        if self.output:
            write_or_print(self.output, text())
        elif self.form == "table" and sys.stdout.isatty():
            formats.show(tables)
        else:
            sys.stdout.write(text())
        if self.plot and draw:
            try:
                plots.save_figure(draw(), self.plot)
            except OSError as error:
                raise OutputError(f"cannot write {self.plot}: {error.strerror}") from error


def write_or_print(path: Path, text: str) -> None:
    """A disk that has filled up during the run must not cost its result."""
    try:
        write_text(path, text)
    except OSError as error:
        sys.stdout.write(text)
        raise OutputError(f"cannot write {path}: {error.strerror}, so it went to standard output") from error
