"""Opens whatever a user gives as a data set, and takes one of its parts."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from robench.data.array_files import npy_parts, npz_parts
from robench.data.arrays import from_arrays
from robench.data.corruptions.official import require_one_set
from robench.data.folders import folder_parts
from robench.data.images import ImageSet, Parts, joined
from robench.data.named import READERS, known_name, named_parts
from robench.data.parquet import parquet_parts
from robench.data.parts import Opener
from robench.data.sampling import stratified_split
from robench.data.tables import TABLE_SUFFIXES, table_parts
from robench.data.torch_sets import from_dataset
from robench.errors import InputError, unknown_name
from robench.files import PathLike, data_folder

Data = Any
"""A name, a path, an (x, y) pair of arrays or tensors, a torch Dataset or an ImageSet."""

PARTS = ("train", "validation", "test", "all")
ADVERSARIAL_TABLE = "adversarial.csv"
SPLIT_PARTS = ("test", "validation", "train")
MAX_HELD_OUT = 1000


def dataset_key(dataset: Data, data_root: PathLike | None = None) -> str | None:
    """The name or absolute path that finds these images again. None for images in memory."""
    if not isinstance(dataset, str | os.PathLike):
        return None
    if isinstance(dataset, str) and (name := known_name(dataset)):
        return name
    path = Path(dataset).expanduser()
    if str(dataset).strip():
        for candidate in (path, data_folder(data_root) / path):
            if os.path.exists(candidate):  # noqa: PTH110 (Path.exists raises for a name that is too long)
                return str(candidate.resolve())
    if isinstance(dataset, str) and not path.suffix and os.sep not in dataset:
        raise unknown_name("data set", dataset, READERS)
    raise InputError(f"the data set {dataset} does not exist")


def open_parts(dataset: Data, data_root: PathLike | None = None, labels: PathLike | None = None) -> Parts:
    key = dataset_key(dataset, data_root)
    if labels and not (key or "").lower().endswith(".npy"):
        raise InputError("--labels goes with a .npy file of images; any other data set has its own")
    if key is None:
        return {"all": partial(_in_memory, dataset)}
    if key in READERS:
        return named_parts(key, data_folder(data_root).absolute())
    require_one_set(path := Path(key))
    parts = _parts_at(path, Path(labels).expanduser() if labels else None)
    return {part: partial(_found_at, path, opener) for part, opener in parts.items()}


def _in_memory(dataset: Data) -> ImageSet:
    if isinstance(dataset, ImageSet):
        return dataset
    if isinstance(dataset, tuple | list) and len(dataset) == 2 and not isinstance(dataset[1], tuple):
        return from_arrays(*dataset)
    return from_dataset(dataset)


def _found_at(path: Path, opener: Opener) -> ImageSet:
    images = opener()
    saved_by_robench = path.name == ADVERSARIAL_TABLE or (path / ADVERSARIAL_TABLE).is_file()
    return replace(images, name=path.name, path=path, adversarial=images.adversarial or saved_by_robench)


def _parts_at(path: Path, labels: Path | None) -> Parts:
    if path.is_dir():
        table = path / ADVERSARIAL_TABLE
        return table_parts(table) if table.is_file() else folder_parts(path)
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return npz_parts(path)
    if suffix == ".npy":
        return npy_parts(path, labels)
    if suffix == ".parquet":
        return parquet_parts(path, [path])
    if suffix in TABLE_SUFFIXES:
        return table_parts(path)
    raise InputError(f"{path} is not a data set: give a folder, or a .npz, .npy, .csv or .parquet file")


def own_part(parts: Parts, part: str) -> ImageSet:
    if part not in PARTS:
        raise unknown_name("part", part, PARTS)
    if part == "all" or "all" in parts:
        images = joined([parts[name]() for name in PARTS if name in parts])
        if images.not_for_testing and part in ("test", "validation"):
            raise InputError(images.not_for_testing)
        return replace(images, not_for_testing=None)
    if part == "test" and part not in parts:
        part = "validation"
    if part not in parts:
        raise InputError(f"the data set has no {part} part, only {' and '.join(parts)}: choose with --part")
    return parts[part]()


def divide(parts: Parts, scheme: str, part: str) -> ImageSet:
    """One of `SPLIT_PARTS`, which are fixed and never share an image.

    `official` keeps the data set's own test part, and takes validation images out of training unless it has those too.
    `80/10/10` pools everything first. A data set with no test part of its own is divided 80/10/10 under either scheme.
    """
    if scheme == "80/10/10" or "all" in parts:
        return _split_off(own_part(parts, "all"), SPLIT_PARTS, part, None)
    if part == "test" or parts.keys() == set(SPLIT_PARTS):
        return own_part(parts, part)
    return _split_off(own_part(parts, "train"), SPLIT_PARTS[1:], part, MAX_HELD_OUT)


def _split_off(images: ImageSet, names: tuple[str, ...], wanted: str, at_most: int | None) -> ImageSet:
    """A tenth goes to each of `names` but the last, which gets the rest."""
    if len(images) < len(names):
        raise InputError(f"{images.name} has too few images ({len(images)}) to divide into {' and '.join(names)}")
    tenth = max(1, min(len(images) // 10, at_most or len(images)))
    return images.subset(stratified_split(images.labels, [tenth] * (len(names) - 1))[names.index(wanted)])
