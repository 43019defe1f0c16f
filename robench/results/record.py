"""What every result has in common."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from robench.errors import InputError, first_line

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
