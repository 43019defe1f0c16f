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
from robench.errors import InputError, blaming, first_line
from robench.files import check_writable, write_text
from robench.render import suite as render

if TYPE_CHECKING:
    from robench.results.gates import SuiteResult

SCANNED_BYTES = 2**16


def run(
    suite: Annotated[Path, typer.Argument(help="The suite file.", metavar="SUITE.yaml")],
    *,
    junit: Annotated[Path | None, option("--junit", "Write the gates as JUnit XML.", "FILE")] = None,
    summary: Annotated[Path | None, option("--summary", "Write a Markdown summary.", "FILE")] = None,
    update_baselines: Annotated[
        bool, option("--update-baselines", "Write this run as the baseline, if the floors pass.")
    ] = False,
    dry_run: Annotated[bool, option("--dry-run", "Check the suite, its models and its data; attack nothing.")] = False,
    allow_suspect: options.AllowSuspect = False,
    form: options.Format = None,
    output: options.Output = None,
    device: options.Devices = None,
    ray: options.Ray = None,
) -> None:
    """Run the evaluations in a suite file, and judge its gates."""
    require_apart({"--junit": junit, "--summary": summary, "--output": output}, [suite, *_files_named_in(suite)])
    reports = Reports(suite.stem, junit, summary)
    try:
        destination = Destination(form, output)

        from robench.api.suite import run as run_suite

        result = run_suite(
            suite,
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
    if dry_run:
        return
    # One file that cannot be written holds back no other.
    with ExitStack() as writes:
        reports.write(result, writes)
        destination.emit(result.results, render.suite_tables(result))
    for line in result.explain().splitlines():
        progress.say(line)
    raise typer.Exit(result.outcome.exit_status if result.gates else 0)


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
