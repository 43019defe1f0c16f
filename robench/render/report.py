"""A study's report as tables, as one HTML page, and as a folder."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from robench.files import PathLike, write_text
from robench.outputs import reserved
from robench.quantities import format_eps
from robench.registry.card import slug
from robench.render import report_figures
from robench.render.formats import illustrated_page, markdown, markdown_text
from robench.render.kinds import PLOT, REPORT
from robench.render.labels import norm_name
from robench.render.plots import Figure, save_figure
from robench.render.table import Cell, Columns, Table, from_columns
from robench.results.record import to_json
from robench.results.report import Comparison, Estimate, StudyReport, StudyTable, Workload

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
        ran = [one for one in report.figures if one.series]
        self._figures = {f"{n}-{slug(one.name)[:40]}.png": one for n, one in enumerate(ran, 1)}
        self._parts: list[Table | str] = [self._settings()]
        """In the order of the page. A picture is there as the name of its file."""
        for table in report.tables:
            self._parts += _comparison_tables(table)
        for name, figure in self._figures.items():
            self._parts += [*report_figures.tables(figure), name]
        self._parts += self._not_run()
        self.tables = [part for part in self._parts if isinstance(part, Table)]

    @cached_property
    def _pictures(self) -> dict[str, Figure]:
        return {name: report_figures.draw(figure) for name, figure in self._figures.items()}

    def html(self) -> str:
        parts = [part if isinstance(part, Table) else self._pictures[part] for part in self._parts]
        return illustrated_page(self.title, parts)

    def write(self, folder: PathLike) -> None:
        """`report.html`, `report.md` with its pictures, and `results.json`."""
        text = [f"# {markdown_text(self.title)}\n"]
        for part in self._parts:
            text.append(markdown(part) if isinstance(part, Table) else f"![A plot of the table above]({part})\n")
        pages = {"results.json": to_json(self.report.results), "report.md": "\n".join(text), "report.html": self.html()}
        with ExitStack() as stack:
            for name in [*self._pictures, *pages]:
                stack.enter_context(reserved("--report", Path(folder, name), REPORT if name in pages else PLOT))
            for name, figure in self._pictures.items():
                save_figure(figure, Path(folder, name))
            for name, page in pages.items():
                write_text(Path(folder, name), page)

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
        headers = ["Models", "Measure", "ε", *VALUE_HEADERS]
        yield Table(f"{table.name}: differences", headers, differences, (), VALUE_HEADERS)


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
    columns: Columns[Workload] = {
        "Size": lambda one: one.size or "as written",
        "Models to train": lambda one: f"{one.models_left:,} of {one.models:,}",
        "Measurements to make": lambda one: f"{one.measurements_left:,} of {one.measurements:,}",
        "Data sets to download": lambda one: ", ".join(one.to_download) or "none",
    }
    title = f"{report.title}: what is left to do"
    return from_columns(title, report.costs, columns, text=["Size", "Data sets to download"])
