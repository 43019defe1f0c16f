"""The record of one model under one attack and threat model."""

import base64
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import field_validator

from robench.results.record import Record

WORST_CASE = "worst-case"


class ClassResult(Record):
    label: int
    name: str
    samples: int
    clean_correct: int
    robust_correct: int


class AttackResult(Record):
    model: str
    dataset: str
    norm: str
    eps: float
    attack: str
    samples: int
    clean_correct: int
    robust_correct: int
    clean_accuracy: float
    robust_accuracy: float
    interval: tuple[float, float]
    """95%, of the robust accuracy."""
    clean_interval: tuple[float, float]
    verdict: Literal["ok", "suspect"]
    findings: list[str]
    weak: bool
    """Only attacks weaker than the default ran, or the attack was targeted, so the figure flatters."""
    forward_passes: int
    backward_passes: int
    seconds: float
    pixel_distance: float
    """The most that any example changed any pixel."""
    median_distance: float | None = None
    """In `norm`, over the images that the attack broke."""
    rechecked: int | None = None
    """How many of the images that sieve had dismissed were attacked again by independent methods."""
    parts: dict[str, float] | None = None
    """AutoAttack's robust accuracy after each of its parts, in the order in which they ran."""
    target: str | None = None
    target_success_rate: float | None = None
    """Among images that the model got right and that are not of the target class."""
    clean_calibration_error: float | None = None
    robust_calibration_error: float | None = None
    per_class: list[ClassResult] | None = None
    seed: int
    repeat: dict[str, Any]
    """The arguments of `robench.attack` that repeat the run. A model or data set given in memory is None."""
    environment: dict[str, str]
    model_checksum: str
    source_checksum: str | None = None
    """Of how the model is written. Results that lack this field have it as their `model_checksum`."""
    weights_digest: str | None = None
    """Of the weights file or registry entry, by which the leaderboard sees that they were replaced."""
    data_fingerprint: str
    created: str
    clean_bits: str
    robust_bits: str
    """Which images stood, for paired tests: see `unpack_bits`."""

    not_in_csv: ClassVar[set[str]] = {"clean_bits", "robust_bits"}

    @field_validator("clean_bits", "robust_bits")
    @classmethod
    def _decodes(cls, text: str) -> str:
        base64.b64decode(text, validate=True)
        return text


def pack_bits(flags: np.ndarray) -> str:
    return base64.b64encode(np.packbits(flags).tobytes()).decode()


def unpack_bits(text: str, count: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8), count=count).astype(bool)


def headline_rows(results: list[AttackResult]) -> list[AttackResult]:
    """For each model and ε, the worst case over the attacks that ran."""
    return [row for row in results if row.attack == WORST_CASE] or results
