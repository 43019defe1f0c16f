"""`robench run`."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from robench import progress
from robench.cli import options
from robench.cli.options import option
from robench.cli.output import Destination, own_stream, require_apart, write_or_print
from robench.errors import InputError, OutputError, blaming, first_line
from robench.files import check_writable, home, write_text
from robench.render import suite as render
from robench.studies.location import require_study, study_path

if TYPE_CHECKING:
    from robench.results.gates import SuiteResult
    from robench.results.report import StudyReport

SCANNED_BYTES = 2**16
REPORT_FILES = ("report.html", "report.md", "results.json")


def run(
    suite: Annotated[Path, typer.Argument(help="A suite or study file, or sf-cnn or fsr.", metavar="SUITE.yaml")],
    *,
    size: Annotated[str | None, option("--size", "Of a study: paper, reduced or smoke.", "SIZE")] = None,
    only: Annotated[str | None, option("--only", "Of a study: some tables and figures, as table-1.", "NAMES")] = None,
    report: Annotated[Path | None, option("--report", "Write a study's pages and pictures here.", "DIR")] = None,
    junit: Annotated[Path | None, option("--junit", "Write the gates as JUnit XML.", "FILE")] = None,
    summary: Annotated[Path | None, option("--summary", "Write a Markdown summary.", "FILE")] = None,
    update_baselines: Annotated[
        bool, option("--update-baselines", "Write this run as the baseline, if the floors pass.")
    ] = False,
    dry_run: Annotated[
        bool, option("--dry-run", "Check the suite, its models and its data, and estimate a study's cost.")
    ] = False,
    allow_suspect: options.AllowSuspect = False,
    form: options.Format = None,
    output: options.Output = None,
    device: options.Devices = None,
    ray: options.Ray = None,
) -> None:
    """Run a suite of gates, or a study of a paper."""
    pages = {f"--report's {name}": report / name for name in REPORT_FILES if report}
    require_apart(
        {"--junit": junit, "--summary": summary, "--output": output, **pages}, [suite, *_files_named_in(suite)]
    )
    reports = Reports(suite.stem, junit, summary)
    try:
        destination = Destination(form, output)
        study = study_path(suite)
        if study and (junit or summary):
            raise InputError(f"{suite} is a study, which has no gates: --output FILE.md writes its tables as Markdown")
        if report:
            require_study(suite, "--report")
            check_writable(report / "report.html")

        from robench.api.suite import run as run_suite

        result = run_suite(
            suite,
            size=size,
            only=only,
            update_baselines=update_baselines,
            allow_suspect=allow_suspect,
            dry_run=dry_run,
            device=device,
            ray=ray,
        )
    except Exception as error:
        with suppress(InputError):
            reports.mark_unfinished(str(error) if isinstance(error, InputError) else first_line(error))
        raise
    if study:
        _emit_study(result, destination, report, only)
    if study or dry_run:
        return
    # One file that cannot be written holds back no other.
    with ExitStack() as writes:
        reports.write(result, writes)
        destination.emit(result.results, render.suite_tables(result))
    for line in result.explain().splitlines():
        progress.say(line)
    raise typer.Exit(result.outcome.exit_status if result.gates else 0)


def _emit_study(result: "StudyReport", destination: Destination, folder: Path | None, only: str | None) -> None:
    from robench.render.report import Pages, cost_tables
    from robench.studies.references import as_typed

    if result.costs:
        destination.emit(result.costs, cost_tables(result))
        return
    pages = Pages(result)
    folder = (
        folder
        or home() / "studies" / "reports" / as_typed(f"{result.name} {result.size or 'report'} {only or ''}")[:100]
    )
    destination.emit(result.results, pages.tables, page=pages.html)
    try:
        pages.write(folder)
    except OSError as error:
        raise OutputError(f"cannot write the report in {folder}: {error.strerror}") from error
    progress.say(f"The report, with its pictures, is {folder / 'report.html'}")


def _files_named_in(suite: Path) -> Iterator[Path]:
    """Baselines, weights and the like. The reports are written before the suite is checked, so it is only scanned."""
    import yaml

    with suppress(OSError, ValueError, yaml.YAMLError), suite.expanduser().open("rb") as file:
        for token in yaml.scan(file.read(SCANNED_BYTES)):
            if isinstance(token, yaml.ScalarToken) and os.path.isfile(path := suite.parent / token.value):  # noqa: PTH113
                yield path


class Reports:
    """The files that CI reads. From the first moment they report a failure, so that a killed run leaves no old pass."""

    def __init__(self, name: str, junit: Path | None, summary: Path | None) -> None:
        for path in (junit, summary):
            if path and not own_stream(path):
                with suppress(OSError):  # this works even on a full disk, where nothing can be written
                    os.truncate(path.expanduser(), 0)
        self.name = name
        self.junit, self.summary = junit and check_writable(junit), summary and check_writable(summary)
        self.mark_unfinished("The run did not finish, so no gate has passed.")

    def mark_unfinished(self, reason: str) -> None:
        for path, draw in ((self.junit, render.unfinished_junit), (self.summary, render.unfinished_summary)):
            if path and not own_stream(path):
                with blaming(f"cannot write {path}"):
                    write_text(path, draw(self.name, reason))

    def write(self, result: "SuiteResult", writes: ExitStack) -> None:
        for path, draw in ((self.junit, render.junit), (self.summary, render.summary)):
            if path:
                writes.callback(write_or_print, path, draw(result))
