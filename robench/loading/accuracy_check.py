"""Stops a run whose clean accuracy shows that the model is given the wrong input or the wrong labels."""

import math
import warnings
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from robench import progress
from robench.data.classes import present_classes
from robench.data.images import ImageSet
from robench.data.published import PublishedEntry
from robench.data.sampling import spread_order
from robench.errors import InputError, blaming
from robench.loading import conventions
from robench.loading.alternatives import ENOUGH, NO_ANSWER, Setup, better_setup
from robench.loading.conventions import Preprocessing
from robench.loading.model_check import ModelCheck
from robench.models.classifier import Classifier
from robench.registry import Card
from robench.runtime.working_copy import working_copy

STAGES = (32, 96, 256)
"""How many of the run's images have been tried after each stage."""
FALSE_ALARM_RATE = 1e-3
"""The probability that an unlucky sample stops a working model is at most this, per check."""
# Both as shares of the way from chance to perfect.
NEAR_CHANCE, WORKING = 0.1, 0.4
BELOW_CARD = 0.03
FOUND_EARLY = 0.15
"""A fall this far below the card is looked for before the run. A smaller one may show only after it."""
MAX_FIXES = 4
SEARCH_PASSES = 1500
"""About the most that the search for a better set-up takes if there is none."""

OVERRIDE = "--allow-low-accuracy skips this check"

Expected = Card | PublishedEntry
"""What states a model's clean accuracy, and on how many images."""


class AccuracyCheck:
    def __init__(self, check: ModelCheck, data: ImageSet, labels: Tensor, rows: np.ndarray, classes: int) -> None:
        """`data` has its own labels, and `labels` the model's class for each image. The run takes `rows` of them."""
        self.check, self.classes, self.samples = check, classes, len(rows)
        # The other images follow the run's own, so that a short run is checked as well as a long one.
        spread = spread_order(labels)
        order = np.concatenate([rows[spread_order(labels[rows])], spread[~np.isin(spread, rows)]])
        self.data, self.given = data.subset(order), Setup(check.model.preprocessing, labels[order])
        self.pixels = self.data.read(slice(min(STAGES[0], self.samples)))

    def run(self, own: Preprocessing, card: Expected | None, doubt_normalisation: bool) -> None:
        """`own` is the preprocessing that the model brings. `card` is given if it was measured on these images."""
        name = self.data.name
        if 0 < self.pixels.max() < 1.5 / 255:
            cause = "they were divided by 255 twice, or are 0 and 1 stored as whole numbers. Give floats in [0, 1]"
            raise InputError(f"the pixels of {name} reach only 1/255: {cause}; {OVERRIDE}")
        is_brief = self.check.spare_passes < SEARCH_PASSES
        card, most = None if is_brief else card, int(min(self.samples, self.check.spare_passes))
        for stage in STAGES:
            right = self.given.right(stage if card else min(stage, most), self._predict)
            if _is_clearly_fine(int(right.sum()), len(right), self.classes, card):
                break
        failure = self._failure(right, card)
        if is_brief and doubt_normalisation:
            progress.say("The query budget is too small to try other preprocessing, so check the clean accuracy.")
        elif not is_brief and (failure or doubt_normalisation or not card):
            # A model mostly fails on the other layout, and a service should not be sent what is meant to fail.
            self._require_no_better(own, doubt_normalisation, bool(failure) or math.isinf(self.check.spare_passes))
        if failure:
            raise InputError(f"{failure}; {OVERRIDE}")

    def _failure(self, right: Tensor, card: Expected | None) -> str | None:
        correct, count, name = int(right.sum()), len(right), self.data.name
        predicted, labels = self.given.predicted[:count], self.given.labels[:count]
        if (predicted == NO_ANSWER).all():
            return f"the model returns NaN on {name}: check its weights, --mean and --std"
        if card:
            # The card's own accuracy is an estimate too.
            lowest = (card.clean_accuracy or 0) - BELOW_CARD - 1 / math.sqrt(card.samples or math.inf)
            return _below(card, correct / count, count, name) if _unlikely(correct, count, lowest) else None
        if not near_chance(correct, count, self.classes):
            return None
        found = f"{_found(correct / count, count, name)}, near chance ({1 / self.classes:.1%})"
        if (predicted + 1 == labels).sum() > count / 2 and self.classes > 2:
            return f"{found}. The labels seem to count from 1: add --class-map 1-based"
        if (predicted == labels + 1).sum() > count / 2 and self.classes > 2:
            return (
                f"{found}. The model seems to count its classes from 1: subtract 1 from its answers. "
                "--class-map 1-based is for data whose labels count from 1"
            )
        return (
            f"{found}. Likely causes: weights not loaded (--weights), an unusual normalisation (--mean, --std), "
            "classes in another order (--class-map), the wrong --dataset or --image-size"
        )

    def _require_no_better(self, own: Preprocessing, doubt_normalisation: bool, doubt_layout: bool) -> None:
        names = present_classes(self.data)
        # Names that pick a few of the model's many classes are no accident, even if it mostly prefers a similar one.
        relabel = not self.data.classes or len(names) * 2 > self.classes
        best = self.given
        for _ in range(MAX_FIXES):  # mistakes come together, so each fix is the start of another search
            others = [*conventions.other_arrangements(best.preprocessing, self.data.shape[0], doubt_layout)]
            if doubt_normalisation:
                others += conventions.other_normalisations(best.preprocessing, own, self.pixels)
            elif best.preprocessing != own:
                others.append(own)
            try:
                better = better_setup(best, others, self._try, relabel)
            except InputError:  # an image outside the run cannot be used, which is no reason to stop it
                return
            if not better:
                break
            best = better
        if best is self.given:
            return
        options = conventions.preprocessing_options(best.preprocessing, self.given.preprocessing, own)
        if not torch.equal(best.labels, self.given.labels):
            indices = dict(zip(self.data.labels.tolist(), best.labels.tolist(), strict=True))
            options.append(conventions.class_map_option(indices, names))
        before, after = (setup.right(ENOUGH, self._try).float() for setup in (self.given, best))
        raise InputError(
            f"{_found(float(before.mean()), len(before), self.data.name)}, but {after.mean():.0%} "
            f"{' and '.join(options)}. Use those options, or the ones that the model was trained with; {OVERRIDE}"
        )

    def _predict(self, preprocessing: Preprocessing, rows: Tensor) -> Tensor:
        return self.check.predictions(preprocessing, self.data.subset(rows))

    def _try(self, preprocessing: Preprocessing, rows: Tensor) -> Tensor:
        """A model may refuse input that its user never gives it. That only rules the alternative out."""
        if preprocessing == self.given.preprocessing:
            with blaming(f"the model fails on {self.data.name}"):
                return self._predict(preprocessing, rows)
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            return self._predict(preprocessing, rows)
        return torch.full_like(rows, NO_ANSWER)


def takes_any_range(classifier: Classifier, images: ImageSet, device: torch.device) -> bool:
    """Whether it is safe to try other normalisations on `device`.

    A model that uses pixels as indices fails on them. On CUDA that would end the process, so it is tried on the CPU.
    """
    if device.type != "cuda":
        return True
    x, took_pixels = images.read([0, 0]), False
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        with working_copy(classifier, torch.device("cpu")) as model, torch.no_grad():
            model(x.clone())
            took_pixels = True
            model(x * 510 - 255)
        return True
    return not took_pixels


def require_cards_accuracy(card: Expected, correct: Tensor, name: str) -> None:
    """`correct` has the clean accuracy of the model on each image of a whole run."""
    accuracy, count, samples = float(correct.double().mean()), len(correct), card.samples or math.inf
    is_random = bool(((correct > 0) & (correct < 1)).any())
    is_other_sample = isinstance(card, PublishedEntry) and card.dataset == "imagenet"  # RobustBench's own subset
    # Otherwise the smaller set of images is part of the larger, so a deterministic model varies only by the rest.
    share = 1 / count + 1 / samples if is_random or is_other_sample else abs(1 / count - 1 / samples)
    expected = card.clean_accuracy or 0
    mean = (expected + accuracy) / 2
    if accuracy < expected - BELOW_CARD - 3 * math.sqrt(mean * (1 - mean) * share):
        raise InputError(f"{_below(card, accuracy, count, name)}; {OVERRIDE}")


def near_chance(correct: int, count: int, classes: int) -> bool:
    near = max(_above_chance(NEAR_CHANCE, classes), 1 / classes + 2 * _chance_std(count, classes))
    return correct / count <= near and _unlikely(correct, count, _above_chance(WORKING, classes))


def _is_clearly_fine(correct: int, count: int, classes: int, card: Expected | None) -> bool:
    """Whether more images would change nothing."""
    accuracy = correct / count
    if not card:
        return accuracy >= _above_chance(NEAR_CHANCE, classes) + 3 * _chance_std(count, classes)
    fallen = max((card.clean_accuracy or 0) - FOUND_EARLY, 0)
    return accuracy >= fallen + 2.5 * math.sqrt(fallen * (1 - fallen) / count)


def _above_chance(share: float, classes: int) -> float:
    return share + (1 - share) / classes


def _chance_std(count: int, classes: int) -> float:
    """The standard deviation of the accuracy of random guesses."""
    return math.sqrt((classes - 1) / count) / classes


def _unlikely(successes: int, trials: int, probability: float) -> bool:
    """Whether so few successes would be a surprise."""
    if successes >= trials * probability:
        return False
    from scipy.special import bdtr

    return bool(bdtr(successes, trials, probability) < FALSE_ALARM_RATE)


def _found(accuracy: float, count: int, name: str) -> str:
    return f"clean accuracy is {accuracy:.0%} on {count:,} images of {name}"


def _below(card: Expected, accuracy: float, count: int, name: str) -> str:
    whose, cause = "its card's", "data or model changed since"
    if isinstance(card, PublishedEntry):
        whose, cause = "the published", f"a file that holds other weights than those of {card.spec}"
    causes = f"other preprocessing (--mean, --std), other labels (--class-map), {cause}"
    return f"{_found(accuracy, count, name)}, far from {whose} {card.clean_accuracy:.0%}. Likely causes: {causes}"
