"""What a training run reports."""

from typing import Any, ClassVar

from robench.results.attack import AttackResult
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


class BeforeAndAfter(Record):
    """A model before and after fine-tuning, under sieve at the training ε, on the same held-out images."""

    before: AttackResult | None = None
    """None if the old model does not know the data's classes."""
    after: AttackResult | None = None
    base_classes: int
    """How many classes the old model chose among."""
    classes: int
    restricted_clean_accuracy: float | None = None
    """Of the old model when it chooses among the data's classes only, if it has others too."""
    failure: str | None = None
    """Why the evaluation did not finish. The model is registered all the same."""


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
    base: str | None = None
    """The model that it was fine-tuned from."""
    comparison: BeforeAndAfter | None = None

    in_csv_if_set: ClassVar[set[str]] = {"base", "comparison"}
