"""`--per-image`: a line for each image, under the worst of the attacks that ran."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from robench.errors import InputError, NotAllSaved
from robench.files import PathLike, check_writable, write_text
from robench.outputs import PER_IMAGE, reserved
from robench.results.attack import AttackResult, headline_rows
from robench.results.record import as_csv, as_json


@contextmanager
def reserved_for_per_image(path: PathLike | None) -> Iterator[None]:
    """Refuses a bad path before the work."""
    if path is None:
        yield
        return
    if Path(path).suffix.lower() not in ("", ".csv", ".json", ".txt"):
        raise InputError(f"--per-image writes CSV or JSON, so {path} must end in .csv or .json")
    with reserved("--per-image", check_writable(path), PER_IMAGE):
        yield


def write_per_image(path: PathLike | None, rows: Sequence[AttackResult], returned: object) -> None:
    """`returned` is what the caller would lose if this raised an ordinary error."""
    if path is None:
        return
    several_norms = any(row.has_several_norms for row in rows)
    lines = [
        vars(line)
        | ({"access": row.access, "queries": row.queries} if row.access else {})
        | ({"threat": row.threat} if several_norms else {})
        for row in headline_rows(rows)
        if not row.corruptions
        for line in row.per_image
    ]
    try:
        write_text(path, as_json(lines) if Path(path).suffix.lower() == ".json" else as_csv(lines))
    except (OSError, InputError) as error:
        raise NotAllSaved(f"cannot write {path}", error, returned) from error
