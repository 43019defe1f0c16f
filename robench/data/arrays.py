"""Images held as one array, in either channel order, as bytes or floats."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from robench.data.images import ImageSet, Store, require_images, row_chunks
from robench.data.labels import labelled
from robench.data.transform import ImageTransform, write_pixels
from robench.errors import InputError, blaming

MAX_PIXELS = 8192 * 8192
ROUNDING_TOLERANCE = 1e-5


class ArrayStore(Store):
    """`array` needs only a shape, a dtype and indexing by rows, so it may lie on disk."""

    def __init__(self, name: str, array: Any, prefer_channels_first: bool = False) -> None:
        shape = tuple(array.shape)
        require_images(math.prod(shape), name)
        if len(shape) not in (3, 4) or array.dtype.kind not in "biuf":
            raise InputError(
                f"{name} holds {array.dtype} of shape {shape}: images are numbers of shape N×H×W×C, N×C×H×W or N×H×W"
            )
        self.name, self.array = name, array
        self.channels_first = len(shape) == 4 and _channels_come_first(shape[1], shape[3], prefer_channels_first)
        if self.channels_first:
            self.size, self.channels = (shape[2], shape[3]), shape[1]
        else:
            self.size, self.channels = (shape[1], shape[2]), math.prod(shape[3:])
        if math.prod(self.size) * max(self.channels, 4) > MAX_PIXELS * 4:
            raise InputError(f"the images of {name} have shape {shape[1:]}, beyond the limit of {MAX_PIXELS:,} pixels")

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

    def _images(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        for chunk in row_chunks(rows, self.array.shape[1:]):
            images = checked_pixels(self.array[chunk], self.name)
            yield images.transpose(0, 2, 3, 1) if self.channels_first else images.reshape(len(chunk), *self.size, -1)


def _channels_come_first(first: int, last: int, when_ambiguous: bool) -> bool:
    if (first in (1, 3)) != (last in (1, 3)):
        return first in (1, 3)
    return when_ambiguous or (first < last and first not in (1, 3))


def checked_pixels(images: np.ndarray, name: str) -> np.ndarray:
    """As bytes, or as float32 in [0, 1]."""
    if images.dtype == np.uint8:
        return images
    low, high = float(images.min()), float(images.max())
    is_integer = images.dtype.kind in "iu"
    if is_integer and low >= 0 and high <= 255:
        return images.astype(np.uint8)
    if low >= -ROUNDING_TOLERANCE and high <= 1 + ROUNDING_TOLERANCE:
        images = images.astype(np.float32, copy=False)
        return images if low >= 0 and high <= 1 else images.clip(0, 1)
    if not np.isfinite([low, high]).all():
        raise InputError(f"{name} has pixels that are NaN or infinite")
    if is_integer:
        raise InputError(f"{name} has integer pixels from {low:g} to {high:g}: scale them to [0, 1] as floats")
    advice = "divide them by 255, or store them as uint8"
    if low < 0:
        advice = "give them without normalisation, and declare that with --mean and --std"
    raise InputError(f"{name} has pixels from {low:.4g} to {high:.4g}, outside [0, 1]: {advice}")


def as_array(values: Any) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def from_arrays(x: Any, y: Any, name: str = "arrays") -> ImageSet:
    with blaming("the images and labels are not arrays"):
        images, labels = as_array(x), as_array(y)
    return labelled(name, ArrayStore(name, images, isinstance(x, torch.Tensor)), len(images), labels)
