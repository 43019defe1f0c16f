"""What the records of `detect`, `spectrum` and `explain` have in common."""

from typing import Literal

from robench.results.record import Record


class AnalysisRecord(Record):
    model: str
    dataset: str
    norm: str
    eps: float
    attack: str
    steps: int | None
    samples: int
    pixel_distance: float
    """The most that any example changed any pixel."""
    verdict: Literal["ok", "suspect"]
    """Suspect if the attack may have been misled, so that its examples are too weak."""
    findings: list[str]
    seed: int
    model_checksum: str
    data_fingerprint: str
