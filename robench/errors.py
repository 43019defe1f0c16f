"""Mistakes that the user can mend."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """Bad usage or input. The command line prints it as one line and exits with status 2."""


class OutputError(OSError):
    """The work is done, but some of it could not be written. The command line exits with status 4."""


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
    """Someone else's exception, short enough to quote in a message."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}".removesuffix(": ")


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Reports a failure inside the user's own code or file as an input error that starts with `what`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{what} ({first_line(error)})") from error
