"""A model's place on a leaderboard."""

from typing import ClassVar, Literal

from robench.results.record import Record
from robench.results.transfer import TransferResult


class LeaderboardEntry(Record):
    """Only rows with the same `data_fingerprint` and `threat` are ranked against each other."""

    rank: int
    model: str
    dataset: str
    norm: str
    eps: float
    samples: int
    clean_correct: int
    robust_correct: int
    """Images that no attack broke."""
    clean_accuracy: float
    robust_accuracy: float
    interval: tuple[float, float]
    pixel_distance: float
    """The most that any example changed any pixel."""
    attacks: list[str]
    verdict: Literal["ok", "suspect"]
    findings: list[str]
    weak: bool
    """Only attacks weaker than the default ran, so the robust accuracy may be too high."""
    p_value: float | None = None
    """Of the exact paired test against the next row."""
    tied_with_next: bool = False
    """The test cannot tell their difference from chance."""
    model_checksum: str
    data_fingerprint: str
    created: str
    """When the latest of its results was."""
    transfers: list[TransferResult]
    """The cells of transfer matrices in which it is the target."""
    threat: str

    not_in_csv: ClassVar[set[str]] = {"transfers", "threat"}

    @property
    def board(self) -> tuple[str, str]:
        return self.data_fingerprint, self.threat
