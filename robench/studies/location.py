"""Tells a study from a suite of gates, without importing anything heavy."""

from contextlib import suppress
from pathlib import Path

from robench.errors import InputError, unknown_name
from robench.files import PathLike

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
OWN_KEYS = {"measures", "tables", "figures"}


def study_path(suite: PathLike) -> Path | None:
    """None if `suite` is no study, or cannot be read: the reader of suites then says why."""
    path = Path(suite).expanduser()
    if str(suite).lower() in BUILT_IN and not path.is_file():
        return BUILT_IN[str(suite).lower()]
    from robench.documents import anywhere, parse_document

    with suppress(InputError):
        return path if OWN_KEYS & parse_document(path, anywhere).values.keys() else None
    return None


def require_study(suite: PathLike, option: str) -> None:
    if study_path(suite):
        return
    from robench.documents import anywhere, parse_document

    if not Path(suite).suffix and not Path(suite).exists():
        raise unknown_name("study", str(suite), BUILT_IN)
    parse_document(suite, anywhere)  # a file that cannot be read is the likelier cause
    raise InputError(f"{option} is for studies, and {suite} has no tables or figures")
