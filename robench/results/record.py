"""What every result has in common."""

import json
from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict

SCHEMA = 1


class Record(BaseModel):
    """One row of a command's result. Every output format is drawn from these."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), ser_json_inf_nan="null", defer_build=True)


def to_json(records: Sequence[BaseModel]) -> str:
    rows = [json.loads(record.model_dump_json()) for record in records]
    return json.dumps({"schema": SCHEMA, "results": rows}, indent=2) + "\n"
