"""What a `robustbench:` model needs from its run: which entry is meant, on which data, and what accuracy to expect."""

import re
from typing import Any

from robench import progress
from robench.data.images import ImageSet
from robench.data.named import READERS
from robench.data.published import HUB, PublishedEntry
from robench.data.transform import ImageTransform
from robench.errors import InputError
from robench.loading.images import choose_images
from robench.models.robustbench.entries import choose_entry, entries_named

CIFAR10_TEST_FINGERPRINT = "d007e1cc7a7923de9bdd411be417a6c4bb37b2eea1c45829d84e84cc347ee6e6"
IMAGENET_VALIDATION = 50_000, 1000
"""Its images and classes."""


def entry_for(model: object, given: dict[str, Any]) -> PublishedEntry | None:
    """None for any other kind of model."""
    if not isinstance(model, str) or not (spec := model.strip()).startswith(f"{HUB}:"):
        return None
    is_open = len({entry.dataset for entry in entries_named(spec)}) > 1
    return choose_entry(spec, _benchmark(given) if is_open and "dataset" in given else None, given.get("norm"))


def _benchmark(given: dict[str, Any]) -> str:
    """Which of RobustBench's data sets the run's images belong to. A file is known by its classes and its size."""
    if name := _named(given):
        return "imagenet" if name == "imagenette" else name
    with progress.shown(False):
        images = choose_images(given, ImageTransform())[0]
    if images.classes and all(re.fullmatch(r"n\d{8}", name) for name in images.classes):
        return "imagenet"
    return f"cifar{images.class_count}" if _common_size(images) == (32, 32) else "other"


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
        # The original photographs differ in size. Corrupted and shrunken copies, on which accuracy is lower, do not.
        return (len(images), images.class_count) == IMAGENET_VALIDATION and not _common_size(images)
    if len(images) != entry.samples:
        return False
    if name := _named(given):
        return name == entry.dataset
    return entry.dataset == "cifar10" and images.fingerprint == CIFAR10_TEST_FINGERPRINT


def _named(given: dict[str, Any]) -> str | None:
    return given["dataset"] if isinstance(given["dataset"], str) and given["dataset"] in READERS else None


def _common_size(images: ImageSet) -> tuple[int, int] | None:
    try:
        with progress.shown(False):
            return images.store.size
    except InputError:
        return None
