"""`robench run`."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import robench
from robench import progress
from robench.cli import options
from robench.cli.options import Option, group, takes
from robench.cli.output import Destination, write_or_print
from robench.cli.reports import mark_unfinished
from robench.errors import InputError, first_line, writing
from robench.files import check_writable, home
from robench.render import suite as render

if TYPE_CHECKING:
    from robench.results.report import StudyReport


@takes(
    group(
        "Suite",
        Option("--update-baselines", None, "Save this run as the baseline, if the floors pass.", bool),
        options.ALLOW_SUSPECT,
        Option("--junit", "FILE", "Write the gates as JUnit XML.", Path),
        Option("--summary", "FILE", "Write a Markdown summary.", Path),
    ),
    group(
        "Study",
        Option("--size", "SIZE", "paper, reduced or smoke."),
        Option("--only", "NAMES", "Only these tables and figures, as table-1; several with commas."),
        Option("--report", "DIR", "Write the report and its plots to this folder.", Path),
    ),
    options.OUTPUT,
    options.WORKERS,
    group("Execution", Option("--dry-run", None, "Check the file, count a study's work, and stop.", bool)),
)
def run(
    suite: Annotated[Path, typer.Argument(help="A suite or study file, or sf-cnn or fsr.", metavar="SUITE.yaml")],
    *,
    report: Path | None = None,
    junit: Path | None = None,
    summary: Path | None = None,
    form: str | None = None,
    output: Path | None = None,
    **given: Any,
) -> None:
    """Run a suite of CI gates, or a paper's experiments."""
    from robench.studies.location import require_study, study_path

    try:
        junit = junit and check_writable(junit)
        summary = summary and check_writable(summary)
        destination = Destination(form, output)
        study = study_path(suite)
        if study and (junit or summary):
            raise InputError(f"{suite} is a study, which has no gates: --output FILE.md writes its tables as Markdown")
        if report:
            require_study(suite, "--report")
            check_writable(report / "report.html")
        result = robench.run(suite, **given)
    except Exception as error:
        mark_unfinished(junit, summary, suite.stem, str(error) if isinstance(error, InputError) else first_line(error))
        raise
    if study:
        _emit_study(result, destination, report, given.get("only"))
    if study or "dry_run" in given:
        return
    # Every file is written, even if another cannot be.
    with ExitStack() as writes:
        for path, draw in ((junit, render.junit), (summary, render.summary)):
            if path:
                writes.callback(write_or_print, path, draw(result))
        destination.emit(result.results, render.suite_tables(result))
    for line in result.explain().splitlines():
        progress.say(line)
    raise typer.Exit(result.outcome.exit_status if result.gates else 0)


def _emit_study(result: "StudyReport", destination: Destination, folder: Path | None, only: str | None) -> None:
    from robench.render.report import Pages, workload_table
    from robench.studies.location import as_typed

    if result.costs:
        destination.emit(result.costs, [workload_table(result)])
        return
    pages = Pages(result)
    name = as_typed(f"{result.name} {result.size or 'report'} {only or ''}")[:100]
    folder = folder or home() / "studies" / "reports" / name
    destination.emit(result.results, pages.tables, page=pages.html)
    with writing(f"the report in {folder}"):
        pages.write(folder)
    progress.say(f"The report, with its plots, is {folder / 'report.html'}")
