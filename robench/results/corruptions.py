"""What lies behind a mean accuracy over common corruptions."""

import base64
from typing import Literal

import numpy as np

from robench.results.record import Record

CORRUPTIONS = "corruptions"
"""The command, and the `norm` and `attack` of a result that is such a mean."""
Source = Literal["generated", "files"]
"""Whether robench corrupted the images, or read them from a folder in an official layout."""


class CorruptionMean(Record):
    source: Source
    accuracies: dict[str, dict[int, float]]
    """By corruption and severity."""
    mce: float | None
    """The mean corruption error, relative to AlexNet's. It is defined only for all of ImageNet-C's corruptions."""
    counts: str
    """Under how many of them each image was classified correctly, a byte each in base64, for paired tests."""

    @property
    def size(self) -> int:
        """How many accuracies it is the mean of."""
        return sum(map(len, self.accuracies.values()))


def pack_counts(counts: np.ndarray) -> str:
    return base64.b64encode(counts.astype(np.uint8).tobytes()).decode()


def unpack_counts(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text, validate=True), np.uint8).astype(int)
