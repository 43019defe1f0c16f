"""What changes when a model is paired with a folder of corrupted images, such as CIFAR-10-C."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from robench import progress
from robench.data.corruptions.official import CorruptedFolder, CorruptedStore, corrupted_folder, enclosing_folder
from robench.data.images import ImageSet
from robench.data.transform import ImageTransform, parse_size
from robench.errors import InputError
from robench.loading.accuracy_check import OVERRIDE
from robench.registry import Card
from robench.results.corruptions import CORRUPTIONS


def folder_for(dataset: object, given: dict[str, Any]) -> CorruptedFolder | None:
    """The data set, if the run is of corruptions alone and it has them already."""
    norms = given.get("norm", "").split(",")
    # One corruption of an official set would be taken for clean images, and be corrupted again.
    if CORRUPTIONS in norms and isinstance(dataset, str) and (found := enclosing_folder(Path(dataset))):
        raise InputError(f"{dataset} is corrupted already: use --dataset {found[0]} --corruption {found[1]}")
    return corrupted_folder(dataset) if norms == [CORRUPTIONS] else None


def corrupted_images(
    folder: CorruptedFolder, given: dict[str, Any], transform: ImageTransform, card: Card | None
) -> ImageSet:
    """They were cropped before they were corrupted, so they are not cropped again."""
    images, part = folder.images(), given.get("part", "test")
    if "labels" in given or part not in ("test", "all"):
        option = "--labels" if "labels" in given else f"--part {part}"
        raise InputError(f"{images.name} holds corrupted test images with their labels, so {option} does not apply")
    if may_have_seen(card) and card and part != "all":
        raise InputError(
            f"{card.name} was trained on 80% of all of {card.dataset}, and so probably on the originals of "
            f"{images.name}: use --dataset {card.dataset} for the images that it held out, or go on with --part all"
        )
    own = images.store.size
    size = parse_size(given.get("image_size") or transform.size or own)
    if size == own:
        return replace(images, transform=ImageTransform(own, transform.channels))
    if not folder.holds_arrays and "image_size" not in given:
        raise InputError(
            f"{images.name} has images of {own[0]}×{own[1]} and the model takes {size[0]}×{size[1]}, but resizing "
            f"weakens corruptions: add --image-size {own[0]}x{own[1]} if the model can take them as they are, "
            f"or --image-size {size[0]}x{size[1]} to resize them all the same"
        )
    progress.say(f"Resizing {images.name} to {size[0]}×{size[1]}, which changes the corruptions.")
    return replace(images, transform=replace(transform.plain(), size=size, crop=given.get("crop", 1.0)))


def may_have_seen(card: Card | None) -> bool:
    """Corrupted images cannot be compared with those that a model was trained on."""
    return bool(card and card.split != "official")


@contextmanager
def checked_as(images: ImageSet) -> Iterator[ImageSet]:
    """For the accuracy check, to which the mildest corruption stands for the clean images, if it is mild."""
    if not isinstance(images.store, CorruptedStore):
        yield images
        return
    name, severity = images.store.folder.mildest
    try:
        yield replace(images, name=f"{images.name} ({name} at severity {severity}, for want of clean images)")
    except InputError as error:
        if severity == 1 or name == "brightness" or not str(error).endswith(OVERRIDE):
            raise
        doubt = str(error).removesuffix(f"; {OVERRIDE}")
        progress.say(f"Going on, since it may be only the corruption, but {doubt}.")
