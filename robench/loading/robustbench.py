"""What a `robustbench:` model needs from its run: which entry is meant, on which data, and what accuracy to expect."""

import re
from typing import Any

from robench import progress
from robench.data.named import READERS
from robench.data.published import HUB, PublishedEntry
from robench.data.transform import ImageTransform
from robench.errors import InputError
from robench.loading.images import choose_images
from robench.loading.official_sets import common_size
from robench.models.robustbench.entries import choose_entry, entries_named
from robench.results.attack import OfficialSet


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
    return f"cifar{images.class_count}" if common_size(images) == (32, 32) else "other"


def with_its_dataset(entry: PublishedEntry, given: dict[str, Any]) -> dict[str, Any]:
    if "dataset" not in given and entry.dataset not in READERS:
        raise InputError(
            f"{entry.spec} is an ImageNet model: give --dataset the folder of ImageNet's validation images, "
            "or use --dataset imagenette"
        )
    return {"dataset": entry.dataset} | given


def is_as_published(entry: PublishedEntry, test_set: OfficialSet | None, given: dict[str, Any]) -> bool:
    """Whether these weights should reach the published clean accuracy on these images."""
    return bool(test_set and test_set.name == entry.dataset and not given.keys() & {"weights", "image_size", "crop"})


def _named(given: dict[str, Any]) -> str | None:
    return given["dataset"] if isinstance(given["dataset"], str) and given["dataset"] in READERS else None
