"""Where a command's result goes."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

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
        self, records: Sequence["BaseModel"], tables: Sequence[Table], draw: Callable[[], "Figure"] | None = None
    ) -> None:
        if self.output:
            write_text(self.output, formats.render(records, tables, self.form))
        elif self.form == "table" and sys.stdout.isatty():
            formats.show(tables)
        else:
            sys.stdout.write(formats.render(records, tables, self.form))
        if self.plot and draw:
            plots.save_figure(draw(), self.plot)
