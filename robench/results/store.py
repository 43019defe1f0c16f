"""Finished runs, kept under ROBENCH_HOME as the JSON that `--format json` prints: one file per run."""

import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from robench import progress
from robench.errors import InputError
from robench.files import home, write_text
from robench.results.record import R, Record, read_records, to_json


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def runs_folder(command: str) -> Path:
    return home() / "results" / command


def store_run(command: str, records: Sequence[Record]) -> bool:
    """Whether it was stored. A run that cannot be is still returned to whoever asked for it."""
    path = runs_folder(command) / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{uuid.uuid4().hex[:8]}.json"
    try:
        write_text(path, to_json(records))
    except OSError as error:
        progress.say(f"This run could not be stored in {path.parent}: {error.strerror}.")
        return False
    return True


def stored_records(command: str, record_type: type[R]) -> list[R]:
    """Those of the oldest run first. A file that cannot be read is named, and hides no other."""
    records = []
    for path in sorted(runs_folder(command).glob("*.json")):
        try:
            records += read_records(path, record_type)
        except InputError as error:
            progress.say(f"Left out: {error}")
    return records
