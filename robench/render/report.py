"""A study's report as tables, as one HTML page, and as a folder."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from robench.files import PathLike, write_text
from robench.outputs import reserved
from robench.quantities import format_eps
from robench.registry.card import slug
from robench.render import report_figures
from robench.render.attack import norm_name
from robench.render.formats import markdown_text, render
from robench.render.kinds import PLOT, REPORT
from robench.render.page import illustrated_page
from robench.render.plots import save_figure
from robench.render.table import Cell, Table
from robench.results.record import to_json
from robench.results.report import Comparison, Estimate, StudyReport, StudyTable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

VALUE_HEADERS = ["Paper", "Paper's attack", "Sieve"]
LEGEND = (
    "Values are in percent: with a 95% interval for one seed, or as mean ± standard deviation over seeds. "
    "Sieve is a strong white-box attack within the same ε, so its robust accuracy is the one to trust. "
    "Differences are in percentage points, with a 95% interval over images and seeds, and * if it excludes zero."
)


class Pages:
    def __init__(self, report: StudyReport) -> None:
        self.report = report
        self.title = f"{report.title} ({report.size} size)" if report.size else report.title
        self._opening = [self._settings(), *(table for one in report.tables for table in _comparison_tables(one))]
        self._drawn = [(one, report_figures.tables(one)) for one in report.figures if one.series]
        self._closing = list(self._not_run())

    @property
    def tables(self) -> list[Table]:
        return [*self._opening, *(table for _, tables in self._drawn for table in tables), *self._closing]

    @cached_property
    def _parts(self) -> list["Table | Figure"]:
        parts: list[Table | Figure] = [*self._opening]
        for figure, tables in self._drawn:
            parts += [*tables, report_figures.draw(figure)]
        return [*parts, *self._closing]

    def html(self) -> str:
        return illustrated_page(self.title, self._parts)

    def write(self, folder: PathLike) -> None:
        """`report.html`, `report.md` with its pictures, and `results.json`."""
        folder = Path(folder)
        names = [f"{n}-{slug(one.name)[:40]}.png" for n, (one, _) in enumerate(self._drawn, 1)]
        text = [f"# {markdown_text(self.title)}\n"]
        pictures: dict[str, Figure] = {}
        for part in self._parts:
            if isinstance(part, Table):
                text.append(render([], [part], "markdown"))
            else:
                name = names[len(pictures)]
                pictures[name] = part
                text.append(f"![A plot of the table above]({name})\n")
        pages = {"results.json": to_json(self.report.results), "report.md": "\n".join(text), "report.html": self.html()}
        with ExitStack() as stack:
            for name in [*pictures, *pages]:
                stack.enter_context(reserved("--report", folder / name, PLOT if name in pictures else REPORT))
            for name, figure in pictures.items():
                save_figure(figure, folder / name)
            for name, page in pages.items():
                write_text(folder / name, page)

    def _settings(self) -> Table:
        rows = [[one.setting, one.paper, one.here, one.of] for one in self.report.departures]
        title = f"{self.title}: {'settings that differ' if rows else 'no setting differs'} from the paper's size"
        return Table(title, ["Setting", "Paper", "Here", "Applies to"], rows, [*self.report.notes, LEGEND])

    def _not_run(self) -> Iterator[Table]:
        tables = [one.title for one in self.report.tables if not any(row.measured or row.sieve for row in one.rows)]
        if titles := [*tables, *(one.title for one in self.report.figures if not one.series)]:
            yield Table("Not run at this size", ["Table or figure"], [[title] for title in titles])


def _comparison_tables(table: StudyTable) -> Iterator[Table]:
    results = [row for row in table.rows if not row.against]
    ran = {row.model for row in results if row.measured or row.sieve}
    if not ran:
        return
    digits = 1 if all(round(row.paper, 3) == row.paper for row in results if row.paper) else 2
    notes = list(table.notes)
    if left_out := dict.fromkeys(row.model for row in results if row.model not in ran):
        notes.append(f"Not run at this size: {', '.join(left_out)}.")
    notes += dict.fromkeys(f"{row.model}, {_radius(row)}: {finding}" for row in results for finding in row.findings)
    rows = [
        [row.model, row.measure, _radius(row), _images(row), _published(row, digits), *_measured(row)]
        for row in results
        if row.model in ran
    ]
    numeric = ["Images", *VALUE_HEADERS]
    yield Table(table.title, ["Model", "Measure", "ε", *numeric], rows, notes, numeric)
    differences = [
        [f"{row.model} − {row.against}", row.measure, _radius(row), _published(row, digits), *_measured(row)]
        for row in table.rows
        if row.against
    ]
    if differences:
        yield Table(
            f"{table.name}: differences", ["Models", "Measure", "ε", *VALUE_HEADERS], differences, (), VALUE_HEADERS
        )


def _radius(row: Comparison) -> str:
    if not row.eps:
        return ""
    pixels = f" ({row.measured.pixel_distance:.3f} per pixel)" if row.norm == "dct" and row.measured else ""
    return format_eps(row.eps) if row.norm == "linf" else f"{norm_name(row.norm)} {format_eps(row.eps)}{pixels}"


def _images(row: Comparison) -> str:
    return ", ".join(dict.fromkeys(f"{one.samples:,}" for one in (row.measured, row.sieve) if one))


def _published(row: Comparison, digits: int) -> str:
    if row.paper is None:
        return ""
    sign = "+" if row.against else ""
    std = "" if row.paper_deviation is None else f" ± {100 * row.paper_deviation:.{digits}f}"
    return f"{100 * row.paper:{sign}.{digits}f}{std}"


def _measured(row: Comparison) -> list[str | Cell]:
    missing = "" if row.against else "not run"
    return [_estimate(row.measured) if row.measured else missing, _estimate(row.sieve) if row.sieve else ""]


def _estimate(one: Estimate) -> Cell:
    value, low, high = (100 * share for share in (one.value, *(one.interval or (0, 0))))
    if not one.seeds:
        star = "*" if low > 0 or high < 0 else ""
        text = f"{value:+.1f} ({low:+.1f} to {high:+.1f}){star}"
    elif one.deviation is None:
        text = f"{value:.1f} ({low:.1f}–{high:.1f})" if one.interval else f"{value:.1f}"
    else:
        text = f"{value:.2f} ± {100 * one.deviation:.2f}"
    return Cell(f"{text} suspect", "bold yellow") if one.verdict == "suspect" else Cell(text)


def workload_table(report: StudyReport) -> Table:
    headers = ["Size", "Models to train", "Measurements to make", "Data sets to download"]
    rows = [
        [
            one.size or "as written",
            f"{one.models_left:,} of {one.models:,}",
            f"{one.measurements_left:,} of {one.measurements:,}",
            ", ".join(one.to_download) or "none",
        ]
        for one in report.costs
    ]
    return Table(f"{report.title}: what is left to do", headers, rows, (), headers[1:3])
