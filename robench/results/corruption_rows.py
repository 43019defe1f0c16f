"""The rows that `robench corruptions` returns."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from pydantic import PrivateAttr

from robench.results.attack import AttackResult
from robench.results.corruptions import Source
from robench.results.record import Record
from robench.results.statistics import wilson_interval


class CorruptionResult(Record):
    """One model under one corruption at one severity."""

    model: str
    corruption: str
    severity: int
    samples: int
    correct: int
    accuracy: float
    interval: tuple[float, float]
    dataset: str
    source: Source
    clean_accuracy: float | None
    """None for images from files, which come without the clean ones."""
    mean_accuracy: float
    """This and `mce` are over all of the model's rows."""
    mce: float | None
    threat: str
    findings: list[str]
    seed: int
    model_checksum: str
    data_fingerprint: str

    _shared: ClassVar[set[str]] = {
        *("model", "samples", "dataset", "threat", "findings", "seed", "model_checksum", "data_fingerprint")
    }
    _mean: AttackResult = PrivateAttr()

    @property
    def mean(self) -> AttackResult:
        """The model's mean as gates, baselines and the leaderboard know it."""
        return self._mean


def corruption_rows(mean: AttackResult) -> Iterator[CorruptionResult]:
    assert mean.corruptions
    shared = mean.model_dump(include=CorruptionResult._shared)
    for name, accuracies in mean.corruptions.accuracies.items():
        for severity, accuracy in accuracies.items():
            row = CorruptionResult(
                **shared,
                corruption=name,
                severity=severity,
                correct=round(accuracy * mean.samples),
                accuracy=accuracy,
                interval=wilson_interval(accuracy * mean.samples, mean.samples),
                source=mean.corruptions.source,
                clean_accuracy=None if mean.clean_correct is None else mean.clean_accuracy,
                mean_accuracy=mean.robust_accuracy,
                mce=mean.corruptions.mce,
            )
            row._mean = mean
            yield row


def means_of(rows: Sequence[CorruptionResult]) -> list[AttackResult]:
    return list({id(row.mean): row.mean for row in rows}.values())
