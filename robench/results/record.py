"""Result records, their JSON, and the finished runs that are kept as such files under ROBENCH_HOME."""

import json
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from robench import progress
from robench.errors import InputError, first_line
from robench.files import home, write_text

SCHEMA = 1


class Record(BaseModel):
    """One row of a command's result. Every output format is drawn from these."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), ser_json_inf_nan="null", defer_build=True)


R = TypeVar("R", bound=Record)


def to_json(records: Sequence[BaseModel]) -> str:
    rows = [json.loads(record.model_dump_json()) for record in records]
    return json.dumps({"schema": SCHEMA, "results": rows}, indent=2) + "\n"


def read_records(path: Path, record_type: type[R]) -> list[R]:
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


def stored_records(command: str, record_type: type[R]) -> list[R]:
    """Those of the oldest run first. A file that cannot be read is named, and hides no other."""
    records = []
    for path in sorted(home().glob(f"results/{command}/*.json")):
        try:
            records += read_records(path, record_type)
        except InputError as error:
            progress.say(f"Left out: {error}")
    return records
