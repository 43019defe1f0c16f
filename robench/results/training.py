"""What a training run reports."""

from typing import Any

from robench.results.record import Record


class Epoch(Record):
    epoch: int
    lr: float
    """At the epoch's first step."""
    loss: float
    train_accuracy: float
    """On the examples that were trained on, adversarial or not."""
    clean_accuracy: float
    """This and the next two are measured on validation images."""
    robust_accuracy: float
    calibration_error: float
    seconds: float


class TrainResult(Record):
    model: str
    """The registered name of the best checkpoint."""
    last_model: str
    architecture: str
    dataset: str
    recipe: dict[str, Any]
    seed: int
    best_epoch: int
    clean_accuracy: float
    """Of the best checkpoint on `samples` test images, as stored."""
    last_clean_accuracy: float
    samples: int
    catastrophic_overfitting: int | None
    """The epoch in which it began."""
    history: list[Epoch]
    folder: str
    """Where the log is."""
    seconds: float
