"""What a `robustbench:` model needs from its run: which entry is meant, on which data, and what accuracy to expect."""

from typing import Any

from robench import progress
from robench.data.images import ImageSet
from robench.data.named import READERS
from robench.data.published import HUB, PublishedEntry
from robench.errors import InputError
from robench.models.robustbench.entries import choose_entry

CIFAR10_TEST_FINGERPRINT = "d007e1cc7a7923de9bdd411be417a6c4bb37b2eea1c45829d84e84cc347ee6e6"
IMAGENET_VALIDATION = 50_000, 1000
"""Its images and classes."""


def entry_for(model: object, given: dict[str, Any]) -> PublishedEntry | None:
    """None for any other kind of model."""
    if isinstance(model, str) and model.strip().startswith(f"{HUB}:"):
        return choose_entry(model.strip(), given.get("dataset"), given.get("norm"))
    return None


def with_its_dataset(entry: PublishedEntry, given: dict[str, Any]) -> dict[str, Any]:
    if "dataset" not in given and entry.dataset not in READERS:
        raise InputError(
            f"{entry.spec} is an ImageNet model: give --dataset the folder of ImageNet's validation images, "
            "or use --dataset imagenette"
        )
    return {"dataset": entry.dataset} | given


def is_as_published(entry: PublishedEntry, images: ImageSet, given: dict[str, Any]) -> bool:
    """Whether these weights should reach the published clean accuracy on these images."""
    if given.keys() & {"weights", "image_size", "crop"}:
        return False
    if entry.dataset == "imagenet":
        return (len(images), images.class_count) == IMAGENET_VALIDATION and _differ_in_size(images)
    if len(images) != entry.samples:
        return False
    if isinstance(given["dataset"], str) and given["dataset"] in READERS:
        return given["dataset"] == entry.dataset
    return entry.dataset == "cifar10" and images.fingerprint == CIFAR10_TEST_FINGERPRINT


def _differ_in_size(images: ImageSet) -> bool:
    """As the original photographs do. Corrupted and shrunken copies, on which accuracy is lower, do not."""
    try:
        with progress.shown(False):
            return not images.store.size
    except InputError:
        return True
