"""A labelled set of images, wherever its pixels are kept."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robench import progress
from robench.data.transform import ImageTransform, Size, parse_size
from robench.errors import InputError

VALUES_AT_A_TIME = 2**22

Rows = Tensor | np.ndarray | Sequence[int] | slice


class Store(ABC):
    """Where pixels are kept. A store can be pickled, and read from several threads at once."""

    size: tuple[int, int]
    channels: int
    channels_are_convertible = False
    """Whether grey or colour depends only on the file format, so that it may be converted to suit the model."""

    @abstractmethod
    def read(self, rows: np.ndarray, transform: ImageTransform, out: np.ndarray) -> None:
        """Fills `out`, float32 N×C×H×W, with pixels in [0, 1]."""

    @abstractmethod
    def contents(self, rows: np.ndarray) -> Iterator[Any]:
        """Buffers that together decide the pixels of `rows`, image by image."""

    def file(self, row: int) -> str | None:
        """The image's own file, if it has one."""
        return None

    def verify(self, rows: np.ndarray) -> None:
        """Raises what reading `rows` would, without resizing anything."""
        for _ in self.contents(rows):
            pass


@dataclass(eq=False, repr=False)
class ImageSet:
    name: str
    store: Store
    labels: Tensor
    """One int64 class index per image."""
    classes: list[str] | None = None
    numbered: bool = True
    """Whether the source gave the indices. If not, they are only the alphabetical order of `classes`."""
    transform: ImageTransform = field(default_factory=ImageTransform)
    adversarial: bool = False
    """Whether robench saved these as adversarial examples, on which low accuracy is expected."""
    path: Path | None = None
    """The file or folder that they come from."""
    rows: np.ndarray | None = None
    """Where each image lies in the store, if that is not simply its index."""
    not_for_testing: str | None = None
    """Why they cannot serve as a test part, if they are or may include training images."""

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def store_rows(self) -> np.ndarray:
        return np.arange(len(self)) if self.rows is None else self.rows

    @property
    def shape(self) -> tuple[int, int, int]:
        """Channels, height and width of what `read` returns."""
        return (self.transform.channels or self.store.channels, *(self.transform.size or self.store.size))

    @property
    def class_count(self) -> int:
        return len(self.classes) if self.classes else int(self.labels.max()) + 1

    def read(self, rows: Rows) -> Tensor:
        """The images at `rows`: a fresh, contiguous float32 N×C×H×W tensor in [0, 1], on the CPU."""
        wanted = self.store_rows[_index(rows)]
        out = torch.empty(len(wanted), *self.shape, dtype=torch.float32, device="cpu")
        if len(wanted):
            self.store.read(wanted, self.full_transform(), out.numpy())
        return out

    def subset(self, rows: Rows) -> "ImageSet":
        index = _index(rows)
        return replace(self, labels=torch.from_numpy(self.labels.numpy()[index]), rows=self.store_rows[index])

    def transformed(self, size: Size | None = None, channels: int | None = None) -> "ImageSet":
        """The same images, brought to this size and these channels as they are read."""
        old = self.transform
        new = replace(old, size=old.size if size is None else parse_size(size), channels=channels or old.channels)
        return self if new == old else replace(self, transform=new)

    @cached_property
    def files(self) -> list[str | None]:
        """Relative to the data set's folder. Those of a named set, which has none, start at their own folder."""
        folder = self.path and (self.path if self.path.is_dir() else self.path.parent)

        def within(file: str) -> str:
            parts = file.removeprefix(f"{folder}{os.sep}").split(os.sep)  # noqa: PTH206
            return "/".join(parts if folder else parts[-2:])

        return [file and within(file) for file in map(self.store.file, self.store_rows.tolist())]

    @property
    def preparation(self) -> str:
        """For people to read."""
        return f"{'×'.join(map(str, self.shape))}, {self.transform.description}"

    @property
    def fingerprint(self) -> str:
        """Equal for two sets only if they hold the same pixels and labels in the same order. Paths do not count."""
        return self._fingerprints[0]

    @property
    def source_fingerprint(self) -> str:
        """As `fingerprint`, but the same whatever the resizing and the numbering of the classes."""
        return self._fingerprints[1]

    @cached_property
    def _fingerprints(self) -> list[str]:
        # Cards and baselines store these, so what goes into them must never change.
        transform, labels = f"{'x'.join(map(str, self.shape))} {self.transform.method}", self.labels.numpy()
        _, first_rows, classes = np.unique(labels, return_index=True, return_inverse=True)
        starts = transform.encode() + labels.tobytes(), first_rows[classes].astype("<i8").tobytes()
        digests = [*map(hashlib.sha256, starts)]
        for rows in row_chunks(self.store_rows, self.shape):
            for buffer in self.store.contents(rows):
                for digest in digests:
                    digest.update(buffer)
        return [digest.hexdigest() for digest in digests]

    def verify(self) -> None:
        """Finds an unreadable image before a run starts, not hours into it."""
        with progress.task(f"Checking {self.name}", len(self)) as advance:
            for rows in row_chunks(self.store_rows, self.shape):
                self.store.verify(rows)
                advance(len(rows))

    def full_transform(self) -> ImageTransform:
        channels, height, width = self.shape
        return replace(self.transform, size=(height, width), channels=channels)


Parts = dict[str, Callable[[], ImageSet]]
"""A data set's own parts, unopened: any of train, validation and test, or just `all` if it has none."""


def row_chunks(rows: np.ndarray, shape: Sequence[int]) -> list[np.ndarray]:
    """`rows` in chunks small enough to hold in memory, for images of this shape."""
    length = max(1, VALUES_AT_A_TIME // int(np.prod(shape)))
    return [rows[start : start + length] for start in range(0, len(rows), length)]


def require_images(count: int, where: object) -> None:
    if not count:
        raise InputError(f"{where} holds no images")


def _index(rows: Rows) -> np.ndarray | slice:
    if isinstance(rows, slice):
        return rows
    index = rows.cpu().numpy() if isinstance(rows, Tensor) else np.asarray(rows)
    return index if index.size else index.astype(np.int64)


class JoinedStore(Store):
    """Several sets, one after another."""

    def __init__(self, sets: Sequence[ImageSet]) -> None:
        self.sets = sets
        self.starts = np.cumsum([0, *map(len, sets)])
        self.channels_are_convertible = sets[0].store.channels_are_convertible

    @cached_property
    def size(self) -> tuple[int, int]:  # type: ignore[override]
        return self.sets[0].store.size

    @cached_property
    def channels(self) -> int:  # type: ignore[override]
        return self.sets[0].store.channels

    def read(self, rows: np.ndarray, transform: ImageTransform, out: np.ndarray) -> None:
        for store, its_rows, places in self._by_store(rows):
            pixels = np.empty((len(its_rows), *out.shape[1:]), np.float32)
            store.read(its_rows, transform, pixels)
            out[places] = pixels

    def contents(self, rows: np.ndarray) -> Iterator[Any]:
        for stretch in np.split(rows, np.flatnonzero(np.diff(self._owners(rows))) + 1):
            for store, its_rows, _ in self._by_store(stretch):
                yield from store.contents(its_rows)

    def verify(self, rows: np.ndarray) -> None:
        for store, its_rows, _ in self._by_store(rows):
            store.verify(its_rows)

    def file(self, row: int) -> str | None:
        images = self.sets[owner := int(self._owners(np.array(row)))]
        return images.store.file(images.store_rows[row - self.starts[owner]])

    def _owners(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, rows, "right") - 1

    def _by_store(self, rows: np.ndarray) -> Iterator[tuple[Store, np.ndarray, np.ndarray]]:
        owners = self._owners(rows)
        for owner in np.unique(owners):
            images, places = self.sets[owner], np.flatnonzero(owners == owner)
            yield images.store, images.store_rows[rows[places] - self.starts[owner]], places


def joined(sets: Sequence[ImageSet]) -> ImageSet:
    if len(sets) == 1:
        return sets[0]
    return replace(sets[0], store=JoinedStore(sets), labels=torch.cat([images.labels for images in sets]), rows=None)
