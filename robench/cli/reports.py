"""Reserves the reports that a command line names, and ensures that no earlier one is mistaken for this run's result.

It reads the raw arguments, before they are parsed, so that it also covers a run that fails on a misspelt option.
"""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

from robench import progress
from robench.cli.output import own_stream
from robench.errors import InputError
from robench.files import home, write_text
from robench.outputs import PER_IMAGE, Output, reserved
from robench.render import kinds
from robench.render.suite import unfinished_junit, unfinished_summary

KINDS = {
    "--junit": kinds.JUNIT,
    "--summary": kinds.SUMMARY,
    "--output": kinds.REPORT,
    "--plot": kinds.PLOT,
    "--report": kinds.REPORT,
    "--per-image": PER_IMAGE,
}
"""Every option that names a report."""
STUDY_FILES = ("report.html", "report.md", "results.json")
DATA_OPTIONS = ("--dataset", "--images")


@contextmanager
def guarding_reports(arguments: list[str]) -> Iterator[None]:
    paths, others = _split(arguments)
    if not paths or {"-h", "--help"}.intersection(others):
        yield
        return
    if dry_run := "--dry-run" in others:
        paths.pop("--report", None)  # a dry run does not outdate a study's report
    inputs = list(_named_files(others))
    folders = [Path(value) for option, value in pairwise(others) if option in DATA_OPTIONS]
    with ExitStack() as stack:
        granted, refusals = {}, []
        # One report that is refused must not leave the others as they were.
        for option, path in _files(paths):
            try:
                output = stack.enter_context(reserved(option, path, KINDS[option], inputs))
                _require_outside_of_data(output, folders)
            except InputError as refusal:
                refusals.append(refusal)
            else:
                stack.enter_context(_set_aside(output, dry_run))
                granted[option] = path
        reason = str(refusals[0]) if refusals else "The run did not finish, so no gate was judged."
        name = next((Path(word).stem for word in others if word.lower().endswith((".yaml", ".yml"))), "robench")
        mark_unfinished(granted.get("--junit"), granted.get("--summary"), name, reason)
        if refusals:
            raise refusals[0]
        yield


def mark_unfinished(junit: Path | None, summary: Path | None, name: str, reason: str) -> None:
    """CI may take a missing report for a pass, so these two say that the run failed."""
    for path, draw in ((junit, unfinished_junit), (summary, unfinished_summary)):
        if path and not own_stream(path):
            with suppress(OSError, InputError):  # the command finds that out too, and says why
                write_text(path, draw(name, reason))


def _split(arguments: list[str]) -> tuple[dict[str, Path], list[str]]:
    """The value of each option in KINDS, and all the other words."""
    words = (part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word]))
    paths, others = {}, []
    for word in words:
        if word not in KINDS:
            others.append(word)
        elif value := next(words, ""):
            paths[word] = Path(value)
    return paths, others


def _files(paths: dict[str, Path]) -> Iterator[tuple[str, Path]]:
    for option, path in paths.items():
        if option == "--report":
            yield from ((option, path / name) for name in STUDY_FILES)
        elif not own_stream(path):
            yield option, path


def _named_files(words: list[str]) -> Iterator[str | Path]:
    """Whatever looks like a file, as in `a.py:build,b.pt`, and what a suite names. A bare word is likelier a name."""
    for word in words:
        yield from (part for part in {word, *re.split("[,:=]", word)} if Path(part).suffix)
    for word in words[1:] if words[:1] == ["run"] else ():
        if os.path.isfile(suite := os.path.expanduser(word)):  # noqa: PTH111, PTH113 (Path raises for a long word)
            from robench.documents import texts_in

            yield suite
            yield from (text if text.startswith("~") else Path(suite).parent / text for text in texts_in(suite))


def _require_outside_of_data(output: Output, folders: list[Path]) -> None:
    """These are found by listing a folder, so they would not be missed once they were set aside."""
    if output.place.parent.parent == (home() / "results").resolve() and output.earlier_files:
        raise output.refusal("which is a stored result")
    if output.kind is kinds.PLOT and output.place.suffix.lower() == ".png":
        for folder in folders:
            if Path(os.path.realpath(folder)) in output.place.parent.parents:
                raise InputError(f"--plot {output.path} would be one of the images of {folder}: choose another place")


@contextmanager
def _set_aside(output: Output, dry_run: bool) -> Iterator[None]:
    """Moves an earlier report to a hidden name at once, which covers a killed run too, until there is a new one."""
    place = output.place
    if output.earlier_files and not _is_stale(output):
        yield
        return
    earlier, moved, quiet = place.with_name(f".{place.name}.earlier"), False, False
    if output.earlier_files:
        try:
            place.replace(earlier)
            moved = True
        except OSError:  # a folder that cannot be written to may still hold a file that can
            with suppress(OSError):
                os.truncate(place, 0)
    try:
        yield
    except SystemExit as ending:
        quiet = not (ending.code or dry_run)  # under torchrun, another process writes it
        raise
    finally:
        with suppress(OSError):
            if moved and output.was_read:
                earlier.replace(place)
            elif place.exists():
                earlier.unlink()
            elif moved and not quiet:
                progress.say(f"The earlier {output.path} is not this run's result, so it is now {earlier}")


def _is_stale(output: Output) -> bool:
    """An empty file says nothing, and a plot that robench did not sign may be an image of the data set."""
    return output.holds(kinds.is_signed_plot if output.kind is kinds.PLOT else output.kind.recognises)
