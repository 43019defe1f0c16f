"""How people name a data set's training, validation and test images, and what follows from the names."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from robench.data.images import ImageSet, Parts
from robench.data.labels import find_column, is_number
from robench.errors import InputError

PART_NAMES = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval", "evaluation"], "validation"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout"], "test"),
}
FILLERS = ("set", "data", "dataset", "split", "image", "images", "img", "imgs", "label", "labels", "x", "y")
"""Words that leave the meaning of a part's name as it is."""
SPLIT_NAMES = ("split", "partition")

_COMPOUND = re.compile(f"([xy]?)({'|'.join(PART_NAMES)})({'|'.join(FILLERS)})?")
_FLAGS = {"1": True, "1.0": True, "true": True, "yes": True, "0": False, "0.0": False, "false": False, "no": False}

Opener = Callable[[], ImageSet]


class Group(NamedTuple):
    """The labelled images that one folder or table gives to a part."""

    name: str
    part: str
    classes: set[str]
    open: Callable[[set[str]], ImageSet]
    """Takes the classes of all the parts, so that a name gets one index in each of them."""


def _words(name: str) -> list[str]:
    """x_test, xTest and xtest are the same two words."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = re.findall("[a-z]+|[0-9]+", re.sub(r"(h[oe]ld)[\W_]out", r"\1out", spaced))
    split = [match.groups() if (match := _COMPOUND.fullmatch(word)) else [word] for word in words]
    return [word for pieces in split for word in pieces if word]


@lru_cache(1024)  # it is asked for every row of a table
def part_in(name: str) -> str | None:
    """The part that a name such as x_test or validation-00000-of-00004 refers to. train_test refers to neither."""
    parts = [PART_NAMES[word] for word in _words(name) if word in PART_NAMES]
    return parts[0] if parts and not {"train", "test"} <= set(parts) else None


def other_words(name: str) -> list[str]:
    return [word for word in _words(name) if word not in PART_NAMES]


def is_plain(name: str) -> bool:
    """Whether it says no more than a part, as test_set and val2017 do, and test_tube does not."""
    return all(word in FILLERS or word.isdigit() for word in other_words(name))


def is_training_path(path: Path) -> bool:
    """Whether whoever gives this path has asked for training images."""
    if path.is_dir():
        return part_in(path.name) == "train" and is_plain(path.name)
    return (part_in(path.stem) or path.parent.name.lower()) == "train"


def parts_in_columns(path: Path, columns: dict[str, list[Any]]) -> list[str] | None:
    """Each image's part, if one of `columns` tells."""
    for header, values in columns.items():
        # A name such as val.csv counts for more than a column that only says where all its images once came from.
        if (parts := _parts_in_column(header, values)) and (len(set(parts)) > 1 or not part_in(path.stem)):
            return parts
    return None


def _parts_in_column(header: str, values: Sequence[Any]) -> list[str] | None:
    """The column may hold names of parts, or be a flag such as is_valid."""
    texts = [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values]
    distinct, flagged = set(texts), part_in(header)
    if flagged and set(other_words(header)) <= {"is", "in", *FILLERS}:
        # A column named valid may only say that an image is intact, and is then true throughout.
        if {_FLAGS.get(text.lower()) for text in distinct} == {True, False}:
            others = "test" if flagged == "train" else "train"
            return [flagged if _FLAGS[text.lower()] else others for text in texts]
        return None
    if len(distinct) > len(PART_NAMES) or not all(map(part_in, distinct)):
        return None
    return [str(part_in(text)) for text in texts]


def has_unclear_split(columns: dict[str, list[Any]]) -> bool:
    """Whether a column that names no parts still divides the images, as by 0, 1 and 2."""
    place = find_column(list(columns), SPLIT_NAMES)
    return place is not None and len(set(list(columns.values())[place])) > 1


def with_unclear_split(path: Path, images: ImageSet) -> ImageSet:
    cause = f"the split of {path} does not say which images are for testing: write train, val or test there"
    return replace(images, not_for_testing=f"{cause}, or take them all with --part all")


def by_rows(opener: Opener, rows: dict[str, np.ndarray]) -> Parts:
    """Parts that are rows of one set."""
    whole = cache(opener)
    return {part: partial(_rows_of, whole, its_rows) for part, its_rows in rows.items() if len(its_rows)}


def by_columns(path: Path, opener: Opener, columns: dict[str, list[Any]]) -> Parts:
    """The parts that one of `columns` gives, each of which has a value per image."""
    if parts := parts_in_columns(path, columns):
        return by_rows(opener, {part: np.flatnonzero(np.array(parts) == part) for part in dict.fromkeys(parts)})
    if has_unclear_split(columns):
        return {"all": lambda: with_unclear_split(path, opener())}
    return {"all": opener}


def _rows_of(opener: Opener, rows: np.ndarray) -> ImageSet:
    images = opener()
    if rows.min() < 0 or rows.max() >= len(images):
        raise InputError(f"the split of {images.name} names rows beyond its {len(images):,} images, which count from 0")
    return images.subset(rows)


def parts_from(
    path: Path, groups: Sequence[Group], unlabelled: Sequence[str] = (), unnamed: Sequence[str] = ()
) -> Parts:
    """As `arranged`. Of several groups for one part, the one with the plainest name counts."""
    candidates: dict[str, list[Group]] = {}
    for part in dict.fromkeys(group.part for group in groups):
        every = [group for group in groups if group.part == part]
        exact = [group for group in every if Path(group.name).stem.lower() in PART_NAMES]
        candidates[part] = exact[-1:] or [group for group in every if is_plain(Path(group.name).stem)] or every
    # One part may number its classes where another names them.
    used = [every[0].classes for part, every in candidates.items() if part != "all" or "train" not in candidates]
    classes = set().union(*(names for names in used if not all(map(is_number, names))))

    def opened(part: str) -> ImageSet:
        if len(candidates[part]) > 1:
            names = " and ".join(group.name for group in candidates[part])
            raise InputError(f"{path} has {names}, and either could be meant: give one of them with --dataset")
        return candidates[part][0].open(classes)

    unnamed = [*(group.name for group in candidates.get("all", ())), *unnamed]
    return arranged(path, {part: partial(opened, part) for part in candidates}, unlabelled, unnamed)


def arranged(path: Path, found: Parts, unlabelled: Sequence[str] = (), unnamed: Sequence[str] = ()) -> Parts:
    """The parts of the data set at `path`. A lone part becomes `all`, which `robench train` can divide.

    In `found`, `all` holds whatever names no part. `unlabelled` names test or validation images that have no labels,
    and `unnamed` the labelled images that name no part.
    """
    parts = dict(found)
    if "all" in parts and (len(parts) > 1 or unlabelled):
        # What lies beside test images is for training, and what lies beside training images may include them.
        parts.setdefault("train", parts.pop("all"))
    if len(parts) != 1:
        return parts
    ((part, opener),) = parts.items()
    if part != "train" or (is_training_path(path) and not unlabelled):
        return {"all": opener}
    if unlabelled:
        cause = f"there are no labels for {unlabelled[0]} in {path}, which leaves only training images: add the labels"
    elif unnamed:
        cause = f"{path} has training images, and {unnamed[0]}, which names no part: put test in its name"
    else:
        cause = f"{path} has labels only for training images: give test images with --dataset"
    reason = f"{cause}, or test the training images with --part train"
    return {"all": lambda: replace(opener(), not_for_testing=reason)}
