"""Searches for the preprocessing or the labelling under which a model is clearly more accurate than as it was given.

Each alternative is compared with the given set-up image by image. It sees the misclassified images first, and is
dropped as soon as it cannot win, so a right set-up costs few passes.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from robench.loading.conventions import Preprocessing
from robench.results.statistics import paired_p_value

STAGES = (32, 64, 128, 256, 512)
"""How many images have been tried after each stage."""
ENOUGH = 256
"""A winner has been tried on this many, so that it is the best alternative and not just a better one."""
GAIN, SIGNIFICANCE = 0.05, 1e-4
"""What a winner gains in accuracy, and the level of McNemar's test."""
ODDS_RATIO = 1.7
"""Preprocessing must also raise the odds of a right answer this much: a weak model can gain 8 points from contrast."""
USEFUL, USEFUL_RELABELLED = 0.2, 0.4
"""The least accuracy of a winner, as a share of the way from a constant guess to perfect. An untrained network
groups similar images too, so a relabelling has to reach more."""
TIE = 0.03
"""Of winners whose accuracies are this close, the first is taken."""
STANDARD_ERRORS = 2
"""How far short of winning an alternative must be to be dropped."""
PER_CLASS_TO_DETECT, PER_CLASS_TO_FIT = 4, 40
"""Images that it takes to see that labels are wrong, and to say what each should be."""
NO_ANSWER = -2

Predict = Callable[[Preprocessing, Tensor], Tensor]
"""The model's class for each of these rows, or NO_ANSWER."""


@dataclass
class Setup:
    preprocessing: Preprocessing
    labels: Tensor
    """Of all images, in the order in which they are tried."""
    predicted: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))
    """For as many of them as have been tried."""

    def right(self, count: int, predict: Predict) -> Tensor:
        """Whether the model is right on each of the first `count` images."""
        if len(self.predicted) < (count := min(count, len(self.labels))):
            more = predict(self.preprocessing, torch.arange(len(self.predicted), count))
            self.predicted = torch.cat([self.predicted, more])
        return self.predicted[:count] == self.labels[:count]


@dataclass
class _Comparison:
    """How many images an alternative gets right that the given set-up gets wrong, and the reverse."""

    gained: int = 0
    lost: int = 0

    @property
    def net(self) -> int:
        return self.gained - self.lost

    def may_reach(self, needed: float) -> bool:
        return self.net + STANDARD_ERRORS * math.sqrt(self.gained + self.lost + 1) >= needed

    def wins(self, needed: float) -> bool:
        return self.net >= needed and paired_p_value(self.gained, self.lost, one_sided=True) < SIGNIFICANCE


@dataclass
class _Alternative(_Comparison):
    preprocessing: Preprocessing = field(default_factory=dict)
    seen_wrong: int = 0
    seen_right: int = 0

    def advance(self, labels: Tensor, right: Tensor, needed: float, predict: Predict) -> None:
        """`lost` is complete only if the alternative is still ahead afterwards. Otherwise it does not matter yet."""
        wrong_rows, right_rows = (~right).nonzero()[:, 0], right.nonzero()[:, 0]
        if len(rows := wrong_rows[self.seen_wrong :]):
            self.gained += int((predict(self.preprocessing, rows) == labels[rows]).sum())
            self.seen_wrong += len(rows)
        while self.net > 0 and self.may_reach(needed) and self.seen_right < len(right_rows):
            rows = right_rows[self.seen_right :][: max(8, self.seen_right)]
            self.lost += int((predict(self.preprocessing, rows) != labels[rows]).sum())
            self.seen_right += len(rows)


def better_setup(setup: Setup, others: Iterable[Preprocessing], predict: Predict, relabel: bool) -> Setup | None:
    """The best of `others` and the relabellings, if it is clearly better. `others` has the likeliest first."""
    if 0.5 ** len(setup.labels) >= SIGNIFICANCE:  # too few images for any winner
        return None
    alternatives = [_Alternative(preprocessing=other) for other in others]
    relabel = relabel and PER_CLASS_TO_DETECT * len(setup.labels.unique()) <= min(len(setup.labels), STAGES[-1])
    for count in sorted({min(stage, len(setup.labels)) for stage in STAGES}):
        if not (alternatives or relabel):
            break
        right, enough = setup.right(count, predict), count >= min(ENOUGH, len(setup.labels))
        labels, predicted = setup.labels[:count], setup.predicted[:count]
        needed = _needed(labels, right, ODDS_RATIO, USEFUL)
        for one in alternatives:
            one.advance(labels, right, needed, predict)
        alternatives = [one for one in alternatives if one.may_reach(needed)]
        leader = max(alternatives, key=lambda one: one.net, default=_Alternative())
        if relabel:
            to_beat = max(_needed(labels, right, 1, USEFUL_RELABELLED), leader.net)
            most = _most_gained(labels, predicted)
            if enough and most >= to_beat and _cross_validated(labels, predicted).wins(to_beat):
                return _relabelled(setup, predict)
            relabel = (most > 0 or count == STAGES[0]) and _Comparison(most).may_reach(to_beat)
        if enough and leader.wins(needed):
            likeliest = next(one for one in alternatives if one.wins(max(needed, leader.net - TIE * count)))
            return Setup(likeliest.preprocessing, setup.labels)
        alternatives = [one for one in alternatives if one.may_reach(leader.net)]
    return None


def _needed(labels: Tensor, right: Tensor, odds_ratio: float, useful: float) -> float:
    """How many more of these images a winner must get right."""
    accuracy, guess = float(right.float().mean()), int(labels.bincount().max()) / len(labels)
    by_odds = odds_ratio * accuracy / (odds_ratio * accuracy + 1 - accuracy)
    return (max(accuracy + GAIN, by_odds, guess + useful * (1 - guess)) - accuracy) * len(right)


def _confusions(labels: Tensor, predicted: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """How often each label met each prediction, and the classes that the rows and the columns belong to."""
    answered = predicted != NO_ANSWER
    truth, answers = labels[answered].numpy(), predicted[answered].numpy()
    rows = labels.unique().numpy()
    columns = np.union1d(rows, answers)
    counts = np.zeros((len(rows), len(columns)))
    np.add.at(counts, (rows.searchsorted(truth), columns.searchsorted(answers)), 1)
    return counts, rows, columns


def _most_gained(labels: Tensor, predicted: Tensor) -> int:
    """A bound on what any relabelling gains. It spares most runs the import of SciPy's solver."""
    counts = _confusions(labels, predicted)[0]
    return int(min(counts.max(0).sum(), counts.max(1).sum())) - int((labels == predicted).sum())


def _fitted(labels: Tensor, predicted: Tensor, to: Tensor) -> Tensor:
    """The labels `to`, under the one-to-one map that makes most of `labels` agree with `predicted`."""
    from scipy.optimize import linear_sum_assignment

    # One vote for each label as it is: it settles ties, and gives a place to classes that were not seen.
    present = to.unique()
    counts, rows, columns = _confusions(torch.cat([labels, present]), torch.cat([predicted, present]))
    chosen = linear_sum_assignment(counts - 0.5 * (rows[:, None] == columns), maximize=True)[1]
    return torch.from_numpy(columns[chosen][rows.searchsorted(to.numpy())])


def _cross_validated(labels: Tensor, predicted: Tensor) -> _Comparison:
    """A map is judged only on images that it was not fitted to."""
    folds = torch.arange(len(labels)) * 4 // len(labels)
    mapped = labels.clone()
    for held_out in (folds == fold for fold in range(4)):
        mapped[held_out] = _fitted(labels[~held_out], predicted[~held_out], labels[held_out])
    before, after = labels == predicted, mapped == predicted
    return _Comparison(int((after & ~before).sum()), int((before & ~after).sum()))


def _relabelled(setup: Setup, predict: Predict) -> Setup:
    setup.right(PER_CLASS_TO_FIT * len(setup.labels.unique()), predict)
    labels = _fitted(setup.labels[: len(setup.predicted)], setup.predicted, setup.labels)
    return Setup(setup.preprocessing, labels, setup.predicted)
