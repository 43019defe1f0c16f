"""Mistakes that the user can fix."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from robench.own_code import is_installed


class InputError(ValueError):
    """Bad usage or input. The command line prints it as one line and exits with status 2."""


class ModelError(InputError):
    """The model itself raised an exception, which its argument quotes."""

    def __str__(self) -> str:
        return f"the model failed ({self.args[0]})"


class QueriesOnly(InputError):
    """The model works outside PyTorch, or returns only classes. Its argument says how that showed."""

    def __str__(self) -> str:
        return f"{self.args[0]}. It can only be queried: use `robench attack` with --access scores or --access labels"


class OutputError(OSError):
    """The work is done, but some of it could not be written. The command line exits with status 4."""


class NotAllSaved(OutputError):
    """The records are complete, and are in `results`."""

    def __init__(self, what: str, cause: Exception, results: Any) -> None:
        super().__init__(f"{what}: {getattr(cause, 'strerror', None) or cause}")
        self.results = results


class ExamplesNotSaved(NotAllSaved):
    def __init__(self, path: object, cause: Exception, results: list[Any]) -> None:
        super().__init__(f"cannot save the examples in {path}", cause, results)


@contextmanager
def writing(what: object, advice: str = "") -> Iterator[None]:
    """Reports a full disk, or any other failure to write, by what was being written."""
    try:
        yield
    except OutputError:
        raise
    except OSError as error:
        raise OutputError(f"cannot write {what}: {error.strerror or error}{advice}") from error


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    choices = {choice.lower(): choice for choice in sorted(known)}
    if close := get_close_matches(name.lower(), choices, n=1):
        return InputError(f"unknown {kind} {name!r}: did you mean {choices[close[0]]!r}?")
    listed = ", ".join(list(choices.values())[:20]) + (", ..." if len(choices) > 20 else "")
    return InputError(f"unknown {kind} {name!r}: choose from {listed}" if choices else f"unknown {kind} {name!r}")


def first_line(error: BaseException) -> str:
    """Someone else's exception, short enough to quote in a message, with its place in the user's own code."""
    # TorchScript puts the cause last, after a listing of the model's code.
    line = (str(error).strip().splitlines() or [""])[-1 if "TorchScript" in str(error) else 0]
    places = [(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(error.__traceback__)]
    return f"{type(error).__name__}: {line}".removesuffix(": ") + own_place(places)


def own_place(places: Iterable[tuple[str, int]]) -> str:
    """The last of these files and lines that is the user's own, to end a message with."""
    own = [(file, number) for file, number in places if Path(file).is_file() and not is_installed(file)]
    return f", at line {own[-1][1]} of {Path(own[-1][0]).name}" if own else ""


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Reports a failure inside the user's own code or file as an input error that starts with `what`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{what} ({first_line(error)})") from error
