"""Choices of rows that depend on the labels alone, never on a seed."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor


def spread_order(labels: Tensor) -> np.ndarray:
    """All rows, shuffled so that any run of them has each class in proportion."""
    # NumPy promises that RandomState's stream never changes, so neither do the splits.
    random = np.random.RandomState(0)
    shuffled = random.permutation(len(labels))
    classes, ranks, counts = _ranks(labels.numpy()[shuffled])
    return shuffled[np.argsort((ranks + random.rand(len(counts))[classes]) / counts[classes], kind="stable")]


def deal(labels: Tensor, sizes: Sequence[int]) -> list[np.ndarray]:
    """Disjoint sets of rows of these sizes, and then the rest."""
    return [np.sort(rows) for rows in np.split(spread_order(labels), np.cumsum(sizes))]


def sample_rows(labels: Tensor, count: int) -> np.ndarray:
    """The first `count` rows, as published figures use, unless the set is sorted by class."""
    classes, ranks, counts = _ranks(labels.numpy())
    changes = np.count_nonzero(np.diff(classes))
    changes_if_shuffled = len(labels) * (1 - ((counts / len(labels)) ** 2).sum())
    in_order = changes < len(counts) and (len(labels) >= 2 * len(counts) or (np.diff(classes) >= 0).all())
    if not in_order and changes > changes_if_shuffled / 2:
        return np.arange(min(count, len(labels)))
    # One image of each class, in an order that favours no end of the alphabet, and then in proportion.
    turns = np.random.RandomState(0).permutation(len(counts))[classes]
    return np.sort(np.lexsort((turns, ranks / counts[classes]))[:count])


def _ranks(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each row its class, numbered without gaps, and its place within that class; and each class's size."""
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    ranks = np.empty(len(labels), np.int64)
    ranks[np.argsort(classes, kind="stable")] = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    return classes, ranks, counts
