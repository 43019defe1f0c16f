"""Result records, their JSON, and the finished runs that are kept as such files under ROBENCH_HOME."""

import csv
import io
import json
import math
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from robench import progress
from robench.errors import InputError, first_line
from robench.files import home, write_text

SCHEMA = 1
_JSON_ONLY = {"threat", "finding_codes", "source_finding_codes"}
MayBeNaN = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]
"""NaN, and null in JSON, where a result does not have it."""


class Record(BaseModel):
    """One row of a command's result. Every output format is drawn from these."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), ser_json_inf_nan="null", defer_build=True)


def to_json(records: Sequence[BaseModel]) -> str:
    return as_json([json.loads(record.model_dump_json()) for record in records])


def as_json(rows: Sequence[dict[str, Any]]) -> str:
    return json.dumps({"schema": SCHEMA, "results": rows}, indent=2) + "\n"


def to_csv(records: Sequence[BaseModel]) -> str:
    """Programs may read CSV by position, so a field that version 1 lacks is a column only where it is asked for."""
    optional = {name for record in records for name in getattr(record, "in_csv_if_set", ())}
    left_out = _JSON_ONLY | {name for name in optional if not any(_is_set(one, name) for one in records)}
    if any(getattr(record, "has_several_norms", False) for record in records):
        left_out -= {"threat"}  # only it has the ε of each
    return as_csv(
        [one.model_dump(mode="json", exclude=left_out.union(getattr(one, "not_in_csv", ()))) for one in records]
    )


def _is_set(record: BaseModel, name: str) -> bool:
    return (value := getattr(record, name, None)) is not None and value is not False


def as_csv(rows: Sequence[dict[str, Any]]) -> str:
    headers = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    lines = ([_csv_cell(row.get(key)) for key in headers] for row in rows)
    csv.writer(text, lineterminator="\n").writerows([map(_csv_cell, headers), *lines])
    return text.getvalue()


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return None if isinstance(value, float) and math.isnan(value) else value
    # A spreadsheet would run text that looks like a formula.
    is_formula = value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{progress.printable(value)}" if is_formula else progress.printable(value)


def read_records[R: Record](path: Path, record_type: type[R]) -> list[R]:
    """The rows of a file that `--format json` wrote. Fields that a later release added are ignored."""
    try:
        document = json.loads(path.read_bytes())
        if document["schema"] == SCHEMA:
            return [record_type.model_validate(row) for row in document["results"]]
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"])) or "a row"
        raise InputError(f"{path} does not hold such results ({field}: {fault['msg']})") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or is not robench's JSON ({first_line(error)})") from error
    raise InputError(f"{path} has schema {document['schema']!r}, and this release reads {SCHEMA}: upgrade robench")


def store_run(command: str, records: Sequence[Record]) -> bool:
    """Whether it was stored. A run that cannot be is still returned to whoever asked for it."""
    path = home() / "results" / command / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{uuid.uuid4().hex[:8]}.json"
    try:
        write_text(path, to_json(records))
    except OSError as error:
        progress.say(f"This run could not be stored in {path.parent}: {error.strerror}.")
        return False
    return True


def stored_records[R: Record](command: str, record_type: type[R]) -> list[R]:
    """Those of the oldest run first. A file that cannot be read is named, and hides no other."""
    records = []
    for path in sorted(home().glob(f"results/{command}/*.json")):
        try:
            records += read_records(path, record_type)
        except InputError as error:
            progress.say(f"Left out: {error}")
    return records
