"""`robench run`."""

import shlex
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
from robench.errors import InputError, NotAllSaved, first_line, writing
from robench.files import check_writable, home
from robench.render import suite as render
from robench.render.views import View, suite_view

if TYPE_CHECKING:
    from robench.results.gates import SuiteResult
    from robench.results.report import StudyReport


@takes(
    group(
        "Suite",
        Option("--update-baselines", None, "Save this run as the baseline, if the floors pass.", bool),
        options.ALLOW_SUSPECT,
        options.EARLY_STOP,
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
    group("Output", options.WIDE, options.PER_IMAGE),
    options.WORKERS,
    group("Execution", Option("--dry-run", None, "Check the file, count a study's work, and stop.", bool)),
)
def run(
    suite: Annotated[Path, typer.Argument(help="A suite or study file, or sf-cnn or fsr.", metavar="SUITE.yaml")],
    *,
    report: Path | None = None,
    junit: Path | None = None,
    summary: Path | None = None,
    wide: bool = False,
    form: str | None = None,
    output: Path | None = None,
    **given: Any,
) -> None:
    """Run a suite of CI gates, or a paper's experiments."""
    from robench.studies.location import require_study, study_path

    unsaved = None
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
    except NotAllSaved as error:
        result, unsaved = error.results, error
    except Exception as error:
        mark_unfinished(junit, summary, suite.stem, str(error) if isinstance(error, InputError) else first_line(error))
        raise
    if study:
        _emit_study(result, destination, report, given.get("only"), wide or result.wide)
    if study or "dry_run" in given:
        return
    command = ["robench", "run", str(suite), *(["--allow-suspect"] if "allow_suspect" in given else [])]
    _emit_suite(result, suite_view(result, wide, [shlex.join(command)]), destination, junit, summary)
    if unsaved:
        raise unsaved
    raise typer.Exit(result.outcome.exit_status if result.gates else 0)


def _emit_suite(
    result: "SuiteResult", view: View, destination: Destination, junit: Path | None, summary: Path | None
) -> None:
    from robench.render.command import explain_command

    # Every file is written, even if another cannot be.
    with ExitStack() as writes:
        if junit:
            writes.callback(write_or_print, junit, render.junit(result))
        if summary:
            writes.callback(write_or_print, summary, render.summary(result, view.tables))
        destination.show(view)
    for line in result.explain().splitlines():
        progress.say(line)
    for command in dict.fromkeys(
        explain_command(row, gate) for row in result.results for gate in row.gates if gate.lost
    ):
        progress.say(f"To see the lost images: {command}")


def _emit_study(
    result: "StudyReport", destination: Destination, folder: Path | None, only: str | None, wide: bool
) -> None:
    from robench.render.report import Pages, workload_table
    from robench.studies.location import as_typed

    if result.costs:
        destination.emit(result.costs, [workload_table(result)])
        return
    pages = Pages(result, wide)
    name = as_typed(f"{result.name} {result.size or 'report'} {only or ''}")[:100]
    folder = folder or home() / "studies" / "reports" / name
    destination.show(View(pages.records, pages.tables, page=pages.html))
    with writing(f"the report in {folder}"):
        pages.write(folder)
    progress.say(f"The report, with its plots, is {folder / 'report.html'}")
