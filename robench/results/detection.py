"""What `detect` reports."""

from typing import ClassVar

from robench.results.analysis import AnalysisRecord
from robench.results.record import Record


class UnseenAttack(Record):
    """An attack or ε that the detector was not fitted on."""

    attack: str
    eps: float
    tpr: float
    auroc: float


class Histogram(Record):
    edges: list[float]
    shares: dict[str, list[float]]
    """Of all values, in each bin: for clean, attacked and noisy images."""


class DetectionResult(AnalysisRecord):
    """Every rate is measured on `held_out` images, of which the detector has seen no version."""

    held_out: int
    accuracy: float
    tpr: float
    fpr: float
    auroc: float
    tpr_interval: tuple[float, float]
    fpr_interval: tuple[float, float]
    noise_fpr: float
    """False alarms on random noise as large as the attack."""
    jpeg_fpr: float
    rounded_tpr: float
    """This and the next after rounding to 8 bits."""
    rounded_fpr: float
    unseen: list[UnseenAttack]
    attacked_accuracy: float
    """The model's own, on all the attacked images."""
    coefficient_histogram: Histogram
    pixel_histogram: Histogram

    not_in_csv: ClassVar[set[str]] = {"coefficient_histogram", "pixel_histogram"}


class FileVerdict(Record):
    file: str
    attacked: bool
    verdict: str
    """attacked or clean."""
    score: float
    resized: bool
    """It was not of the size that the detector was fitted on. Resizing can hide a perturbation, or look like one."""
    detector: str
    """What it was fitted on."""
