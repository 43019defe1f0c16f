"""Finds the study, and the tables and figures, that a command line names. Imports nothing heavy."""

import re
from contextlib import suppress
from pathlib import Path

from robench.documents import anywhere, parse_document
from robench.errors import InputError, unknown_name
from robench.files import PathLike

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
OWN_KEYS = {"measures", "tables", "figures"}


def study_path(suite: PathLike) -> Path | None:
    """None if `suite` is no study, or cannot be read: the reader of suites then says why."""
    path = Path(suite).expanduser()
    if str(suite).lower() in BUILT_IN and not path.is_file():
        return BUILT_IN[str(suite).lower()]
    with suppress(InputError):
        return path if OWN_KEYS & parse_document(path, anywhere).values.keys() else None
    return None


def require_study(suite: PathLike, option: str) -> None:
    if study_path(suite):
        return
    if not Path(suite).suffix and not Path(suite).exists():
        raise unknown_name("study", str(suite), BUILT_IN)
    parse_document(suite, anywhere)  # a file that cannot be read is the likelier cause
    raise InputError(f"{option} is for studies, and {suite} has no tables or figures")


def as_typed(name: str) -> str:
    return re.sub(r"[\W_]+", "-", name.casefold()).strip("-")


def is_called(name: str, wanted: str) -> bool:
    """`table-1` is Table 1 on every data set, but not Table 10. `figure-6` is Figures 6a and 6b."""
    return name == wanted or bool(re.match(rf"{re.escape(as_typed(wanted))}((?<=\d)[a-z])?(-|$)", as_typed(name)))
