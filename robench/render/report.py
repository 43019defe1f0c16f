"""A study's report as tables, as one HTML page, and as a folder."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from robench.files import PathLike, write_text
from robench.outputs import reserved
from robench.registry.card import slug
from robench.render import report_figures
from robench.render.formats import Records, markdown, markdown_text
from robench.render.kinds import PLOT, REPORT
from robench.render.page import page
from robench.render.plots import Figure, save_figure
from robench.render.study_tables import LEGEND, comparison_tables, wide_records
from robench.render.table import Columns, Table, from_columns
from robench.results.record import to_json
from robench.results.report import StudyReport, Workload


class Pages:
    def __init__(self, report: StudyReport, wide: bool = False) -> None:
        self.report = report
        self.title = f"{report.title} ({report.size} size)" if report.size else report.title
        ran = [one for one in report.figures if one.series]
        self._figures = {f"{n}-{slug(one.name)[:40]}.png": one for n, one in enumerate(ran, 1)}
        self._parts: list[Table | str] = [*self._settings()]
        """In the order of the page. A picture is there as the name of its file."""
        self.records: Records = (
            [row for table in report.tables for row in wide_records(table)] if wide else report.results
        )
        for table in report.tables:
            self._parts += comparison_tables(table, report.replication, wide)
        for name, figure in self._figures.items():
            self._parts += [*report_figures.tables(figure), name]
        self._parts += self._not_run()
        if isinstance(first := self._parts[0], Table):
            legend = LEGEND if report.tables and not wide else []
            self._parts[0] = replace(first, notes=[*report.notes, *first.notes, *legend])
        self.tables = [part for part in self._parts if isinstance(part, Table)]

    @cached_property
    def _pictures(self) -> dict[str, Figure]:
        return {name: report_figures.draw(figure) for name, figure in self._figures.items()}

    def html(self) -> str:
        parts = [part if isinstance(part, Table) else self._pictures[part] for part in self._parts]
        return page(self.title, parts)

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
            for name, content in pages.items():
                write_text(Path(folder, name), content)

    def _settings(self) -> Iterator[Table]:
        rows = [[one.setting, one.paper, one.here, one.of] for one in self.report.departures]
        size, header = ("the paper's size", "Paper") if self.report.replication else ("the full size", "Full size")
        if rows or self.report.replication:
            title = f"{self.title}: {'settings that differ' if rows else 'no setting differs'} from {size}"
            yield Table(title, ["Setting", header, "Here", "Applies to"], rows)

    def _not_run(self) -> Iterator[Table]:
        tables = [one.title for one in self.report.tables if not any(row.measured or row.sieve for row in one.rows)]
        if titles := [*tables, *(one.title for one in self.report.figures if not one.series)]:
            yield Table("Not run at this size", ["Table or figure"], [[title] for title in titles])


def workload_table(report: StudyReport) -> Table:
    columns: Columns[Workload] = {
        "Size": lambda one: one.size or "as written",
        "Models to train": lambda one: f"{one.models_left:,} of {one.models:,}",
        "Measurements to make": lambda one: f"{one.measurements_left:,} of {one.measurements:,}",
        "Data sets to download": lambda one: ", ".join(one.to_download) or "none",
    }
    title = f"{report.title}: what is left to do"
    return from_columns(title, report.costs, columns, text=["Size", "Data sets to download"])
