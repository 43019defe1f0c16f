"""Choices of rows that depend on the data alone, never on a seed."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from robench.data.images import ImageSet, JoinedStore
from robench.data.transform import ImageTransform
from robench.errors import InputError

GOLDEN_RATIO = (1 + 5**0.5) / 2

# Published results are on the first images of these. MNIST is recognised in any file, since it is not wholly shuffled.
PUBLISHED = ("cifar10", "cifar100", "mnist", "svhn")
MNIST_TEST_LABELS = "2fd8de6bdb8d11780b4b96dc57847bcfe6953f7c32aa48bfcd8237c3b7847243"

LOG_BAYES_FACTOR = np.log(10_000)
LONG_CONTEXT = 24
BLOCKS, BLOCK_LENGTH = 16, 16
THUMBNAIL = (32, 32)
KOLMOGOROV_LIMIT = 2.3
"""A shuffled series exceeds it once in 20,000 times."""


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


def is_shuffled(images: ImageSet) -> bool:
    """Whether the first images of the set represent it."""
    whole, labels = images.rows is None, images.labels.numpy()
    if whole and isinstance(images.store, JoinedStore):
        return False
    if whole and images.path is None and images.name in PUBLISHED:
        return True
    is_mnist = hashlib.sha256(labels.astype("<i8").tobytes()).hexdigest() == MNIST_TEST_LABELS
    return is_mnist or not (labels_are_ordered(labels) or _pixels_drift(images))


def ranks_within(groups: np.ndarray) -> np.ndarray:
    """For each row, how many earlier rows are in its group."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def labels_are_ordered(labels: np.ndarray) -> bool:
    """Whether a label can be predicted from its place, or from the labels before it."""
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    shares, changes = counts / len(labels), np.count_nonzero(np.diff(classes))
    # These two also hold for sets that are too small for the test below.
    one_run_each = changes < len(counts) and (len(labels) >= 2 * len(counts) or (np.diff(classes) >= 0).all())
    if one_run_each or changes <= len(labels) * (1 - (shares**2).sum()) / 2:
        return True
    for contexts in _contexts(classes):
        seen, seen_alike = ranks_within(contexts), ranks_within(contexts * len(counts) + classes)
        for prior in (len(counts), 30 * len(counts)):
            # A Dirichlet-multinomial model for each context, against the classes' overall shares.
            gains = (prior + seen_alike / shares[classes]) / (prior + seen)
            if np.log(gains).cumsum().max() > LOG_BAYES_FACTOR:
                return True
    return False


def _contexts(classes: np.ndarray) -> Iterator[np.ndarray]:
    """Ways to group the rows, none of which says anything about a shuffled label."""
    rows = np.arange(len(classes))
    width = -(-len(rows) // 2)
    while width >= 4:
        yield rows // width
        width //= 4
    yield np.roll(classes, 1)
    # The same images several times over, as in CIFAR-10-C, repeat a long stretch of labels.
    before = sliding_window_view(np.pad(classes, (LONG_CONTEXT, 0), constant_values=-1)[:-1], LONG_CONTEXT)
    yield before @ np.random.RandomState(0).randint(2**20, size=LONG_CONTEXT)


def _pixels_drift(images: ImageSet) -> bool:
    """Whether brightness, contrast or fine detail changes along the set, as when one source follows another."""
    # Blocks of adjacent rows, since a parquet file is read a row group at a time.
    starts = np.linspace(0, max(len(images) - BLOCK_LENGTH, 0), BLOCKS).astype(int)
    rows = np.unique((starts[:, None] + np.arange(BLOCK_LENGTH)).clip(max=len(images) - 1))
    # The model's own resizing must not count, or two models would get different images.
    thumbnails = replace(
        images, transform=ImageTransform(THUMBNAIL, 3 if images.store.channels_are_convertible else None)
    )
    with suppress(InputError):  # a bad image is reported if it is among those tested
        x = thumbnails.read(rows)
        measures = torch.stack([x.mean((1, 2, 3)), x.std((1, 2, 3)), x.diff().abs().mean((1, 2, 3))]).numpy()
        return any(_cusum(values.round(5)) > KOLMOGOROV_LIMIT for values in measures)
    return False


def _cusum(values: np.ndarray) -> float:
    """The CUSUM statistic of their ranks, which has Kolmogorov's distribution if their order is random."""
    ordered = np.sort(values)
    ranks = (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / 2
    return float(np.abs((ranks - ranks.mean()).cumsum()).max() / (max(ranks.std(), 1) * np.sqrt(len(ranks))))
