"""How the classes of a training set relate to those of the model that training starts from."""

from contextlib import suppress
from dataclasses import dataclass

from robench.data.classes import known_classes, match_classes, present_classes
from robench.data.images import ImageSet
from robench.data.sampling import spread_order
from robench.errors import InputError
from robench.loading.accuracy_check import STAGES, near_chance
from robench.loading.model_check import ModelCheck


@dataclass(frozen=True)
class ClassMatch:
    indices: dict[int, int]
    """The model's class for each of the data's labels that it knows."""
    outputs: int
    """How many classes the model has."""
    complete: bool
    """Whether it knows them all, and so can be scored on this data."""
    names: list[str] | None = None
    """Of the model's classes."""

    @property
    def keeps_head(self) -> bool:
        return self.complete and len(set(self.indices.values())) == self.outputs


def match_to_model(
    check: ModelCheck, images: ImageSet, outputs: int, class_map: str | dict[str, str] | None
) -> ClassMatch:
    """As `attack` matches them. A match by position alone counts only if the model then does better than chance."""
    present, names = present_classes(images), check.model.classes
    by_name = known_classes(present, outputs, names) if images.classes else {}
    matched = match_classes(images, outputs, names, class_map) if class_map else None
    with suppress(InputError):
        matched = matched or match_classes(images, outputs, names)
    if matched and (class_map or len(by_name) == len(present) or _beats_chance(check, matched, len(present))):
        indices = dict(zip(images.labels.tolist(), matched.labels.tolist(), strict=True))
        return ClassMatch(indices, outputs, True, matched.classes)
    return ClassMatch(by_name, outputs, False)


def _beats_chance(check: ModelCheck, images: ImageSet, classes: int) -> bool:
    for count in STAGES:
        sample = images.subset(spread_order(images.labels)[:count])
        correct = int((check.predictions(check.model.preprocessing, sample) == sample.labels).sum())
        if near_chance(correct, len(sample), classes):
            return False
        if correct > 0.75 * len(sample):
            return True
    return correct > len(sample) / classes
