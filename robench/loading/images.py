"""Which of a data set's images a model is tested on."""

from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from robench import progress
from robench.data.corruptions.official import CorruptedStore
from robench.data.images import ImageSet, Parts, row_chunks
from robench.data.named import DEFAULT, READERS, is_downloaded
from robench.data.parts import is_training_path
from robench.data.sampling import spread_order
from robench.data.sources import SPLIT_PARTS, Data, divide, open_parts, own_part
from robench.data.transform import ImageTransform
from robench.errors import InputError
from robench.loading.corrupted import corrupted_images, folder_for, may_have_seen
from robench.registry.card import IN_MEMORY, Card, Split

COMPARED, THUMBNAIL = 256, (8, 8)


def dataset_of(given: dict[str, Any], card: Card | None) -> Data:
    if "dataset" not in given and card and card.dataset == IN_MEMORY:
        raise InputError(f"{card.name} was trained on images in memory: say what to test it on with --dataset")
    return given.get("dataset", card.dataset if card else DEFAULT)


def choose_images(given: dict[str, Any], transform: ImageTransform, card: Card | None = None) -> tuple[ImageSet, bool]:
    """The images, transformed for the model, and whether the card's accuracy was measured on them."""
    dataset, part = dataset_of(given, card), given.get("part", "test")
    if folder := folder_for(dataset, given):
        return corrupted_images(folder, given, transform, card), False
    parts = _parts(dataset, given["data_root"], given.get("labels"))
    if card and part in SPLIT_PARTS and (own := _own_data(card, dataset, parts)):
        parts, trained_here = own, _is_trained(card)
        images = divide(parts, card.split, part) if trained_here else _as_asked(parts, given)
        as_on_card = part == "test" and not given.keys() & {"image_size", "crop", "weights"}
        if "all" in parts and trained_here:
            progress.say(f"{card.name} was trained on {images.name}, so only its {part} part is used.")
    else:
        images, as_on_card = _as_asked(parts, given), False
        if card and card.split != "official" and part in ("test", "validation") and not images.adversarial:
            _require_unseen(card, images, given["data_root"])
    return transformed_for(images, transform, given), as_on_card


def transformed_for(images: ImageSet, transform: ImageTransform, given: dict[str, Any]) -> ImageSet:
    """As the model's own `transform` and the user's options ask."""
    if images.transform != ImageTransform() and transform == ImageTransform():
        transform = images.transform
    transform = replace(transform, crop=given.get("crop", transform.crop))
    return replace(images, transform=transform).transformed(given.get("image_size"))


def unseen_parts(given: dict[str, Any], split: Split, card: Card | None) -> tuple[Parts, Split, bool]:
    """The data to fine-tune the model of `card` on, and a split whose test images it has not been trained on either.

    The last value says whether that is the split that it was trained with.
    """
    dataset = dataset_of(given, card)
    parts = _parts(dataset, given["data_root"], given.get("labels"))
    if not card or not _is_trained(card):
        return parts, split, False
    if own := _own_data(card, dataset, parts):
        if split != card.split and "all" not in own:
            progress.say(f"Keeping the {card.split} split that {card.name} was trained with.")
        return own, card.split, True
    if _is_here(card.dataset, given["data_root"]):
        test = divide(parts, split, "test")
        if seen := _seen_in_training(card, test, given["data_root"]):
            raise InputError(
                f"{card.name} was trained on {seen} images sampled from those that {test.name} would hold out: "
                f"use --dataset {card.dataset}, or give the data set a test part of new images"
            )
    return parts, split, False


def was_trained_on(card: Card, images: ImageSet, given: dict[str, Any]) -> bool:
    """For any other part, `choose_images` has made sure that it was not."""
    if given.get("part") not in ("train", "all") or not _is_trained(card):
        return False
    if isinstance(images.store, CorruptedStore):
        return may_have_seen(card)
    if isinstance(dataset := dataset_of(given, card), str) and dataset == card.dataset:
        return True
    return _is_here(card.dataset, given["data_root"]) and bool(_seen_in_training(card, images, given["data_root"]))


def _is_trained(card: Card) -> bool:
    """Whether it is known which images of its data set it was trained on."""
    return card.recipe is not None or card.split != "official"


def _as_asked(parts: Parts, given: dict[str, Any]) -> ImageSet:
    part = given.get("part")
    images = own_part(parts, part or "test")
    if "all" not in parts:
        if part in (None, "test") and "test" not in parts:
            progress.say(f"{images.name} has no labelled test part, so its validation part is used.")
    elif images.path and is_training_path(images.path):
        if part in ("test", "validation"):
            raise InputError(
                f"{images.path} is named as training images, so it has no {part} part: "
                "give other images with --dataset, or test these with --part train"
            )
    elif part in ("train", "validation") and not parts["all"]().not_for_testing:
        progress.say(f"{images.name} is not divided into parts, so all of it is used as --part {part}.")
    return images


def _require_unseen(card: Card, images: ImageSet, data_root: str) -> None:
    """A model that was trained on 80% of a whole data set has seen most of any copy of its official test part."""
    if not _is_here(card.dataset, data_root):
        progress.say(f"{card.name} was trained on 80% of {card.dataset}, which is not here to compare with.")
    elif seen := _seen_in_training(card, images, data_root):
        raise InputError(
            f"{card.name} was trained on {seen} images sampled from {images.name}: "
            f"use --dataset {card.dataset} for the images that it held out, or test all of these with --part all"
        )


def _is_here(dataset: str, data_root: str) -> bool:
    return is_downloaded(dataset, Path(data_root)) if dataset in READERS else Path(dataset).exists()


def _seen_in_training(card: Card, images: ImageSet, data_root: str) -> str | None:
    """How many of a sample, as `12 of 256`."""
    sample = _thumbnails(images.subset(spread_order(images.labels)[:COMPARED]))
    labels: Any = card.data_options.get("labels")
    seen = len(sample & _thumbnails(divide(_parts(card.dataset, data_root, labels), card.split, "train")))
    # One or two may be chance duplicates, which public data sets have.
    return f"{seen} of {len(sample)}" if seen > max(2, len(sample) // 20) else None


def _thumbnails(images: ImageSet) -> set[bytes]:
    small = replace(images, transform=ImageTransform(THUMBNAIL, 1))
    pixels = ((small.read(rows) * 255).round().byte() for rows in row_chunks(np.arange(len(small)), small.shape))
    return {one.tobytes() for batch in pixels for one in batch.numpy()}


def _own_data(card: Card, dataset: Data, parts: Parts) -> Parts | None:
    """The data that the card was made on, if this is it.

    A data set that robench divided is known by its contents, since it may have been moved, or have gained a test part.
    """
    same_name = isinstance(dataset, str) and dataset == card.dataset
    if card.held_out is None or card.dataset in READERS:
        return parts if same_name else None
    for name in ("all", "train") if same_name or "all" in parts else ():
        if name == "all" or name in parts:
            pool: Parts = {"all": cache(partial(own_part, parts, name))}
            if len(pool["all"]()) < len(SPLIT_PARTS):
                continue
            if divide(pool, card.split, "test").transformed(card.size, card.channels).fingerprint == card.held_out:
                return pool
    if same_name:
        raise InputError(
            f"{dataset} has changed since {card.name} was trained on it, so the held-out images cannot be told from "
            "the rest: give other images, train again, or take all of them knowingly with --part all"
        )
    return None


def _parts(dataset: Data, data_root: str, labels: str | None) -> Parts:
    """Models share one reading of a named set or an unchanged file, or each would unpack a copy of its own."""
    if isinstance(dataset, str) and dataset in READERS:
        return _kept_parts(dataset, data_root, None)
    if isinstance(dataset, str) and dataset.endswith((".npz", ".parquet")) and not labels and Path(dataset).is_file():
        status = Path(dataset).stat()
        return _kept_parts(dataset, data_root, (status.st_ino, status.st_size, status.st_ctime_ns))
    return {part: cache(opener) for part, opener in open_parts(dataset, data_root, labels).items()}


@lru_cache(maxsize=1)
def _kept_parts(dataset: str, data_root: str, version: object) -> Parts:
    return {part: cache(opener) for part, opener in open_parts(dataset, data_root).items()}
