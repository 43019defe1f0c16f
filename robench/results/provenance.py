"""Which weights a result was measured on, in a form that can be checked later without loading the model."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robench.registry import Card
from robench.results.record import Record


class Provenance(Record):
    name: str
    origin: dict[str, Any]
    """The arguments that load the model and its images. A model or data set given in memory is None."""
    checksum: str
    weights_digest: str | None


def weights_digest(origin: Mapping[str, Any], card: Card | None) -> str | None:
    """Changes with the weights file or the registry entry. None if there is neither, as when code loads its own."""
    file = Path(origin.get("weights") or origin.get("model") or "")
    if file.is_absolute() and file.is_file():
        with file.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()
    if card is None:
        return None
    unusual = card.model_dump(include={"channel_order", "layout"}, exclude_defaults=True).values()
    return hashlib.sha256(repr((card.checksum, card.mean, card.std, card.size, *unusual)).encode()).hexdigest()
