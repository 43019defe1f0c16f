"""Corrupted images that lie in a folder, in the layout of CIFAR-10-C and CIFAR-100-C, or of ImageNet-C."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from robench import progress
from robench.data.array_files import MAX_LABEL_BYTES, StoredArray
from robench.data.arrays import ArrayStore
from robench.data.corruptions.names import GROUPS, NAMES, SEVERITIES, Corruption
from robench.data.images import ImageSet, Store
from robench.data.labels import labelled
from robench.data.pictures import FileStore, entries, files_under, is_picture
from robench.data.transform import ImageTransform
from robench.errors import InputError

EXTRA = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
"""The official sets have these too, for validation. They are no part of the benchmark."""
ALEXNET_ERRORS = {
    "gaussian_noise": 0.886428,
    "shot_noise": 0.894468,
    "impulse_noise": 0.92264,
    "defocus_blur": 0.81988,
    "glass_blur": 0.826268,
    "motion_blur": 0.785948,
    "zoom_blur": 0.79836,
    "snow": 0.866816,
    "frost": 0.826572,
    "fog": 0.819324,
    "brightness": 0.564592,
    "contrast": 0.853204,
    "elastic_transform": 0.646056,
    "pixelate": 0.71784,
    "jpeg_compression": 0.6065,
}
"""On ImageNet-C, as the mean over the severities. From github.com/hendrycks/robustness."""


class CorruptedFolder:
    """`places` has the .npy file, or the folder of class folders, of each corruption and severity that is there."""

    def __init__(self, path: Path, places: dict[Corruption, Path]) -> None:
        self.path, self.places = path, places
        self.mildest = min(places, key=lambda one: (one.severity, ALEXNET_ERRORS[one.name]))
        self.holds_arrays = places[self.mildest].suffix == ".npy"

    def images(self) -> ImageSet:
        """Under the mildest corruption, which is as near as the folder comes to the clean images."""
        name, store = self.path.name, CorruptedStore(self, [self.mildest])
        labels = self._labels if self.holds_arrays else [file.partition("/")[0] for file in self._files]
        return replace(labelled(name, store, len(labels), labels), path=self.path)

    def require(self, wanted: Sequence[Corruption]) -> None:
        """Each must be there, with the same images as the others."""
        if missing := [one for one in wanted if one not in self.places]:
            there = {name for name, _ in self.places}
            what = dict.fromkeys(f"{name}/{severity}" if name in there else name for name, severity in missing)
            raise InputError(
                f"{self.path} lacks {', '.join(what)}: complete it, or choose with --corruption and --severity"
            )
        with progress.task(f"Listing {self.path.name}", len(wanted)) as advance:
            for one in wanted:
                if not self.holds_arrays:
                    self._require_same_files(self.places[one])
                elif (array := self._array(one)).shape != (shape := self._array(self.mildest).shape):
                    raise InputError(f"{array.path} has shape {array.shape}, but {self.mildest.name}.npy has {shape}")
                advance(1)

    def open(self, corruption: Corruption) -> tuple[Store, int]:
        """Its pixels, and the row at which they start."""
        place = self.places[corruption]
        if self.holds_arrays:
            return ArrayStore(place.name, self._array(corruption)), (corruption.severity - 1) * len(self._labels)
        return FileStore(self.path.name, place, self._files), 0

    @cached_property
    def _labels(self) -> np.ndarray:
        """Of one severity. The official file repeats them for each, and some copies do not."""
        if not (path := self.path / "labels.npy").is_file():
            raise InputError(f"{self.path} is incomplete: it has {self.mildest.name}.npy but no labels.npy")
        labels = np.atleast_1d(StoredArray(path).load(MAX_LABEL_BYTES))
        count = self._array(self.mildest).shape[0] // len(SEVERITIES)
        if len(labels) not in (count, count * len(SEVERITIES)):
            raise InputError(f"{path} has {len(labels):,} labels, for five severities of {count:,} images")
        if (labels.reshape(-1, *labels[:count].shape) != labels[:count]).any():
            raise InputError(f"{path} does not repeat its labels five times, so the files are not ordered by severity")
        return labels[:count]

    def _array(self, corruption: Corruption) -> StoredArray:
        array = StoredArray(self.places[corruption])
        if len(array.shape) < 3 or not array.shape[0] or array.shape[0] % len(SEVERITIES):
            raise InputError(f"{array.path} has shape {array.shape}, which is not five severities of the same images")
        return array

    @cached_property
    def _files(self) -> list[str]:
        return _pictures_in(self.places[self.mildest])

    def _require_same_files(self, place: Path) -> None:
        if (files := _pictures_in(place)) != self._files:
            odd = min({*files} ^ {*self._files})
            lacking = self.places[self.mildest] if odd in files else place
            raise InputError(f"{self.path} is incomplete: {lacking} lacks {odd}, which another corruption has")


class CorruptedStore(Store):
    """Reads the first of `corruptions`. Its contents, and so a fingerprint, cover all of them."""

    def __init__(self, folder: CorruptedFolder, corruptions: Sequence[Corruption]) -> None:
        self.folder, self._stores = folder, [folder.open(one) for one in corruptions]
        self._first, self._start = self._stores[0]
        self.channels_are_convertible = self._first.channels_are_convertible

    @cached_property
    def size(self) -> tuple[int, int]:  # type: ignore[override]
        return self._first.size

    @cached_property
    def channels(self) -> int:  # type: ignore[override]
        return self._first.channels

    def read(self, rows: np.ndarray, transform: ImageTransform, out: np.ndarray) -> None:
        self._first.read(rows + self._start, transform, out)

    def contents(self, rows: np.ndarray) -> Iterator[Any]:
        for store, start in self._stores:
            yield from store.contents(rows + start)

    def file(self, row: int) -> str | None:
        return self._first.file(row + self._start)


def corrupted_folder(dataset: object) -> CorruptedFolder | None:
    """None for any other data set."""
    if not isinstance(dataset, str | Path) or not (path := Path(dataset)).is_absolute() or not path.is_dir():
        return None
    places: dict[Corruption, Path] = {}
    for group, names in GROUPS.items():
        for name in names:
            places |= _severities(name, path / group / name) | _severities(name, path / name)
    arrays = [name for name in NAMES if (path / f"{name}.npy").is_file()]
    # Beside class folders, one file of such a name is more likely a stray.
    if arrays and not places and ((path / "labels.npy").is_file() or not any(map(os.path.isdir, entries(path)))):
        places = {Corruption(name, severity): path / f"{name}.npy" for name in arrays for severity in SEVERITIES}
    return CorruptedFolder(path, places) if places else None


def enclosing_folder(path: Path) -> tuple[Path, str] | None:
    """If `path` is one corruption, or one severity of it: the folder that has them all, and the corruption's name."""
    if path.suffix == ".npy":
        is_one = path.stem in (*NAMES, *EXTRA) and path.with_name("labels.npy").is_file()
        return (path.parent, path.stem) if is_one else None
    own = path.parent if re.fullmatch("[1-5]", path.name) else path
    if own.name not in (*NAMES, *EXTRA) or not _severities(own.name, own):
        return None
    return own.parent.parent if own.parent.name in (*GROUPS, "extra") else own.parent, own.name


def require_one_set(path: Path) -> None:
    """For commands that know nothing of corruptions, and would take them or their severities for classes."""
    root, name = enclosing_folder(path) or (path, None)
    if name and path.is_file():
        progress.say(f"If {path.name} has five severities, this mixes them. `robench corruptions` keeps them apart.")
    elif name == path.name or corrupted_folder(path):
        raise InputError(
            f"{path} holds corrupted copies of the same images: evaluate them with `robench corruptions --dataset "
            f"{root}`, or in a suite whose only threat model is corruptions"
        )


def _severities(name: str, folder: Path) -> dict[Corruption, Path]:
    """A class too may be called fog, but it has no numbered folders of folders."""
    places = {Corruption(name, severity): folder / str(severity) for severity in SEVERITIES}
    return {one: place for one, place in places.items() if place.is_dir() and any(map(os.path.isdir, entries(place)))}


def _pictures_in(folder: Path) -> list[str]:
    return [file for file in files_under(folder) if "/" in file and is_picture(file)]
