"""Which of a data set's images a model is tested on."""

from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from robench import progress
from robench.data.framing import Framing
from robench.data.images import ImageSet, Parts
from robench.data.named import DEFAULT, READERS
from robench.data.sources import Data, open_parts, own_part
from robench.data.splits import DEALT, divide
from robench.errors import InputError
from robench.registry import Card
from robench.registry.card import IN_MEMORY

_verified: set[str] = set()


def dataset_of(given: dict[str, Any], card: Card | None) -> Data:
    if "dataset" not in given and card and card.dataset == IN_MEMORY:
        raise InputError(f"{card.name} was trained on images in memory: say what to test it on with --dataset")
    return given.get("dataset", card.dataset if card else DEFAULT)


def choose_images(given: dict[str, Any], framing: Framing, card: Card | None = None) -> tuple[ImageSet, bool]:
    """The images, framed for the model, and whether they are the ones that the card's accuracy was measured on."""
    dataset, part = dataset_of(given, card), given.get("part", "test")
    parts = _parts(dataset, given["data_root"], given.get("labels"))
    if card and part in DEALT and _is_own_data(card, dataset, parts):
        trained_here = card.recipe is not None or card.split != "official"
        images = divide(parts, card.split, part) if trained_here else own_part(parts, part)
        as_on_card = part == "test" and not given.keys() & {"image_size", "crop", "weights"}
        if "all" in parts and trained_here:
            progress.say(f"{card.name} was trained on {images.name}, so only its {part} part is used.")
    else:
        images, as_on_card = own_part(parts, part), False
        if "all" in parts and part in ("train", "validation"):
            progress.say(f"{images.name} is not divided into parts, so all of it stands for --part {part}.")
        if card and card.split != "official" and not images.adversarial:
            progress.say(
                f"{card.name} was trained on 80% of {card.dataset}: any of those among these images flatter it."
            )
    if images.framing != Framing() and framing == Framing():
        framing = images.framing
    framing = replace(framing, crop=given.get("crop", framing.crop))
    return replace(images, framing=framing).framed(given.get("image_size")), as_on_card


def _is_own_data(card: Card, dataset: Data, parts: Parts) -> bool:
    """A data set that robench divided is known by its contents, since it may have been moved, or added to."""
    same_name = isinstance(dataset, str) and dataset == card.dataset
    if card.held_out is None or card.dataset in READERS:
        return same_name
    enough = "all" in parts and len(own_part(parts, "all")) >= len(DEALT)
    if enough and divide(parts, card.split, "test").framed(card.size, card.channels).fingerprint == card.held_out:
        return True
    if same_name:
        raise InputError(
            f"{dataset} has changed since {card.name} was trained on it, so the held-out images cannot be told from "
            "the rest: give other images, train again, or take all of them knowingly with --part all"
        )
    return False


def _parts(dataset: Data, data_root: str, labels: str | None) -> Parts:
    """Several models in a row share one reading of a named set, or of a file that has not changed."""
    if isinstance(dataset, str) and dataset in READERS:
        return _kept_parts(dataset, data_root, None)
    if isinstance(dataset, str) and dataset.endswith((".npz", ".parquet")) and not labels and Path(dataset).is_file():
        status = Path(dataset).stat()
        return _kept_parts(dataset, data_root, (status.st_ino, status.st_size, status.st_ctime_ns))
    return {part: cache(opener) for part, opener in open_parts(dataset, data_root, labels).items()}


@lru_cache(maxsize=1)
def _kept_parts(dataset: str, data_root: str, version: object) -> Parts:
    return {part: cache(opener) for part, opener in open_parts(dataset, data_root).items()}


def verify_once(images: ImageSet) -> None:
    if images.fingerprint not in _verified:
        images.verify()
        _verified.add(images.fingerprint)
