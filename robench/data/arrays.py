"""Images held as one array, in either channel order, as bytes or floats."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from robench.data.images import ImageSet, Store, require_images, runs
from robench.data.labels import labelled
from robench.data.transform import ImageTransform, write_pixels
from robench.errors import InputError, blaming

MAX_PIXELS = 8192 * 8192
ROUNDING_SLACK = 1e-5


class ArrayStore(Store):
    """`array` needs only a shape, a dtype and indexing by rows, so it may lie on disk."""

    def __init__(self, name: str, array: Any, prefer_channels_first: bool = False) -> None:
        shape = tuple(array.shape)
        require_images(int(np.prod(shape, dtype=np.float64) > 0), name)
        if len(shape) not in (3, 4) or array.dtype.kind not in "biuf":
            raise InputError(
                f"{name} holds {array.dtype} of shape {shape}: images are numbers of shape N×H×W×C, N×C×H×W or N×H×W"
            )
        self.name, self.array = name, array
        self.channels_first = len(shape) == 4 and _channels_come_first(shape[1], shape[3], prefer_channels_first)
        self.height, self.width, self.depth = (*shape[2:], shape[1]) if self.channels_first else (*shape[1:], 1)[:3]
        if self.height * self.width * max(self.depth, 4) > MAX_PIXELS * 4:
            raise InputError(f"the images of {name} have shape {shape[1:]}, beyond the limit of {MAX_PIXELS:,} pixels")

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def channels(self) -> int:
        return self.depth

    def read(self, rows: np.ndarray, transform: ImageTransform, out: np.ndarray) -> None:
        done = 0
        for images in self._images(rows):
            write_pixels(transform.apply(images), out[done : done + len(images)])
            done += len(images)

    def contents(self, rows: np.ndarray) -> Iterator[Any]:
        for images in self._images(rows):
            form = f"{images.dtype}{images.shape[1:]}".encode()
            for image in np.ascontiguousarray(images):
                yield from (form, image)

    def verify(self, rows: np.ndarray) -> None:
        if self.array.dtype != np.uint8:
            for _ in self._images(rows):
                pass

    def _images(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        for run in runs(rows, self.array.shape[1:]):
            images = checked_pixels(self.array[run], self.name)
            yield images.transpose(0, 2, 3, 1) if self.channels_first else images.reshape(len(run), *self.size, -1)


def _channels_come_first(first: int, last: int, on_a_tie: bool) -> bool:
    if (first in (1, 3)) != (last in (1, 3)):
        return first in (1, 3)
    return on_a_tie or (first < last and first not in (1, 3))


def checked_pixels(images: np.ndarray, name: str) -> np.ndarray:
    """As bytes, or as float32 in [0, 1]."""
    if images.dtype == np.uint8:
        return images
    low, high, whole = float(images.min()), float(images.max()), images.dtype.kind in "iu"
    if whole and low >= 0 and high <= 255:
        return images.astype(np.uint8)
    if low >= -ROUNDING_SLACK and high <= 1 + ROUNDING_SLACK:
        images = images.astype(np.float32, copy=False)
        return images if low >= 0 and high <= 1 else images.clip(0, 1)
    if not np.isfinite([low, high]).all():
        raise InputError(f"{name} has pixels that are NaN or infinite")
    if whole:
        raise InputError(f"{name} has whole-number pixels from {low:g} to {high:g}: scale them to [0, 1] as floats")
    cure = "give them without normalisation, and declare that with --mean and --std"
    raise InputError(
        f"{name} has pixels from {low:.4g} to {high:.4g}, outside [0, 1]: "
        + (cure if low < 0 else "divide them by 255, or store them as uint8")
    )


def as_array(values: Any) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def from_arrays(x: Any, y: Any, name: str = "arrays") -> ImageSet:
    with blaming("the images and labels are not arrays"):
        images, labels = as_array(x), as_array(y)
    return labelled(name, ArrayStore(name, images, isinstance(x, torch.Tensor)), len(images), labels)
