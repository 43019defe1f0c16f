"""What happened to each image. It comes with a fresh result, and is not stored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from robench.results.record import Record


class ClassResult(Record):
    label: int
    name: str
    samples: int
    clean_correct: int
    robust_correct: int


@dataclass(frozen=True)
class ImageResult:
    """One line of `--per-image`. Labels and predictions are the model's class indices."""

    index: int
    """Its place in the data set's file, folder or split, from 0, whatever `--samples` is."""
    file: str | None
    label: int
    prediction: int
    adversarial_prediction: int
    robust: int
    """1 or 0."""
    distance: float | None
    """Of the adversarial example. None if there is none, and 0 if the clean image is misclassified."""
    label_name: str
    prediction_name: str
    adversarial_prediction_name: str
    model: str
    dataset: str
    norm: str
    eps: float


@dataclass(frozen=True)
class Example:
    """An image that the attack broke, for a report to show. Pictures are H×W×C bytes."""

    row: int
    """Its place among the images that were evaluated."""
    clean: np.ndarray
    perturbation: np.ndarray
    adversarial: np.ndarray
    amplification: float
    """By how much `perturbation` is enlarged."""


@dataclass(frozen=True)
class ImageColumns:
    """Each has a value for every image."""

    index: np.ndarray
    file: Sequence[str | None]
    label: np.ndarray
    prediction: np.ndarray
    adversarial_prediction: np.ndarray
    correct: np.ndarray
    robust: np.ndarray
    """This and `correct` are 0 or 1, or for a random model the share of its samples."""
    distance: np.ndarray
    classes: Sequence[str]
    examples: Sequence[Example]
    places: np.ndarray | None = None
    """If the run stopped early, which of its images these are."""
    is_minimal: bool = False
    """`distance` and `adversarial_prediction` are then those of the nearest example, also where it is beyond ε."""

    def class_name(self, label: int) -> str:
        return self.classes[label] if label < len(self.classes) else str(label)

    def by_class(self) -> list[ClassResult]:
        counts, correct, robust = (np.bincount(self.label, weights) for weights in (None, self.correct, self.robust))
        return [
            ClassResult(
                label=label,
                name=self.class_name(label),
                samples=int(counts[label]),
                clean_correct=round(correct[label]),
                robust_correct=round(robust[label]),
            )
            for label in counts.nonzero()[0].tolist()
        ]

    def lines(self, rows: slice, model: str, dataset: str, norm: str, eps: float) -> list[ImageResult]:
        classes = np.stack([self.label[rows], self.prediction[rows], self.adversarial_prediction[rows]], 1).tolist()
        robust = (self.robust[rows] > 0.5).astype(int).tolist()
        # The judge allows for rounding, which would show here as an example just outside ε.
        most = math.inf if self.is_minimal else eps
        distances = np.where(self.correct[rows] > 0.5, self.distance[rows].astype(float).clip(max=most), 0)
        columns = zip(self.index[rows].tolist(), self.file[rows], classes, robust, distances.tolist(), strict=True)
        lines = []
        for index, file, (label, before, after), is_robust, distance in columns:
            has_example = math.isfinite(distance) and (self.is_minimal or not is_robust)
            numbers = index, file, label, before, after, is_robust, distance if has_example else None
            names = self.class_name(label), self.class_name(before), self.class_name(after)
            lines.append(ImageResult(*numbers, *names, model, dataset, norm, eps))
        return lines
