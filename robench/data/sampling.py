"""Choices of rows that depend on the data alone, never on a seed."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from robench.data.images import ImageSet
from robench.data.shuffling import is_shuffled, ranks_within

GOLDEN_RATIO = (1 + 5**0.5) / 2


def spread_order(labels: Tensor) -> np.ndarray:
    """All rows, shuffled so that any contiguous slice has each class in proportion."""
    # NumPy promises that RandomState's stream never changes, so neither do the splits.
    random = np.random.RandomState(0)
    shuffled = random.permutation(len(labels))
    classes, ranks, counts = _ranks(labels.numpy()[shuffled])
    return shuffled[np.argsort((ranks + random.rand(len(counts))[classes]) / counts[classes], kind="stable")]


def stratified_split(labels: Tensor, sizes: Sequence[int]) -> list[np.ndarray]:
    """Disjoint sets of rows of these sizes, and then the rest."""
    return [np.sort(rows) for rows in np.split(spread_order(labels), np.cumsum(sizes))]


def subset_rows(images: ImageSet, count: int) -> np.ndarray:
    """The first `count` rows of a shuffled set, as in published results. Of any other set, a stratified sample."""
    if count >= len(images) or is_shuffled(images):
        return np.arange(min(count, len(images)))
    return _stratified(images.labels.numpy(), count)


def _stratified(labels: np.ndarray, count: int) -> np.ndarray:
    """One row of each class, and then the classes in proportion. A larger sample contains every smaller one."""
    random = np.random.RandomState(0)
    classes, ranks, counts = _ranks(labels)
    # The smallest fractional parts of multiples of the golden ratio lie evenly, from a class's first row to its last.
    order = np.argsort((random.rand(len(counts))[classes] + ranks * GOLDEN_RATIO) % 1, kind="stable")
    classes, ranks, counts = _ranks(labels[order])
    tie_break = random.permutation(len(counts))[classes]  # so that low class indices are not favoured
    return np.sort(order[np.lexsort((tie_break, ranks / counts[classes]))[:count]])


def _ranks(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each row its class, numbered without gaps, and its place within that class; and each class's size."""
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return classes, ranks_within(classes), counts
