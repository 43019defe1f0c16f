"""A torch Dataset of (image, label) pairs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from robench.data.arrays import ArrayStore, as_array, from_arrays
from robench.data.images import ImageSet, Store, require_images
from robench.data.labels import LABEL_NAMES, labelled
from robench.data.pictures import picture_pixels
from robench.data.transform import ImageTransform
from robench.errors import InputError, blaming
from robench.runtime.seeding import seeded

REPEATS = 12
TARGETS_CHECKED = 256
WHOLE_SET_SAMPLERS = (data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)


class DatasetStore(Store):
    def __init__(self, name: str, dataset: Any) -> None:
        self.name, self.dataset = name, dataset
        self.channels_are_convertible = isinstance(_item(dataset, 0)[0], Image.Image)
        first = self._one(0)
        self.size, self.channels = first.size, first.channels
        if not all(np.array_equal(first.array, self._one(0).array) for _ in range(REPEATS)):
            raise InputError(f"{name} returns a different image each time: remove its random transforms")

    def read(self, rows: np.ndarray, transform: ImageTransform, out: np.ndarray) -> None:
        for place, row in enumerate(rows):
            self._one(row).read(np.zeros(1, int), transform, out[place : place + 1])

    def contents(self, rows: np.ndarray) -> Iterator[Any]:
        for row in rows:
            yield from self._one(row).contents(np.zeros(1, int))

    def _one(self, row: int) -> ArrayStore:
        image, name = _item(self.dataset, row)[0], f"image {row} of {self.name}"
        pixels = picture_pixels(image.copy(), name) if isinstance(image, Image.Image) else as_array(image)
        return ArrayStore(name, pixels[None], isinstance(image, Tensor))


def _item(dataset: Any, row: int) -> tuple[Any, Any]:
    with blaming(f"item {row} of the data set is not an image and a label"):
        item = dataset[int(row)]
        if isinstance(item, dict):
            image = next(item[key] for key in ("image", "img", "pixel_values", "x") if key in item)
            return image, next(item[key] for key in LABEL_NAMES if key in item)
        return item[0], item[1]


def _labels(dataset: Any) -> Any:
    """`targets` saves decoding every image, but a transform or a subclass may return other labels than it lists."""

    def labels_of(rows: Iterable[int]) -> list[np.ndarray]:
        return [as_array(_item(dataset, row)[1]) for row in rows]

    targets = as_array(getattr(dataset, "targets", ()))
    if targets.shape == (len(dataset),) and targets.dtype.kind in "iu":
        one_of_each = np.unique(targets, return_index=True)[1]
        rows = np.union1d(one_of_each, np.linspace(0, len(targets) - 1, TARGETS_CHECKED).astype(int))
        if np.array_equal(labels_of(rows), targets[rows]):
            return targets
    return labels_of(range(len(dataset)))


def from_dataset(dataset: Any) -> ImageSet:
    if isinstance(dataset, DataLoader):
        return _from_loader(dataset)
    images = _image_set(dataset)
    # torchvision's sets are the training images unless told otherwise, so giving one is not asking for those.
    split = getattr(dataset, "split", None) or getattr(dataset, "_split", None)
    if getattr(dataset, "train", None) is True or str(split).lower() in ("train", "training", "trainval", "extra"):
        advice = 'make it with train=False or split="test", or test the training images with part="train"'
        return replace(images, not_for_testing=f"this {images.name} holds training images: {advice}")
    return images


def _from_loader(loader: DataLoader) -> ImageSet:
    """A sampler may pick the held-out images from among the training images."""
    images = from_dataset(loader.dataset)
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if isinstance(sampler, WHOLE_SET_SAMPLERS):
        return images
    with seeded(0), blaming("the sampler of the DataLoader does not give rows of its data set"):
        rows = sorted({int(row) for row in islice(sampler, len(images))})
        require_images(len(rows), "the DataLoader")
        return images if len(rows) == len(images) else replace(images.subset(rows), not_for_testing=None)


def _image_set(dataset: Any) -> ImageSet:
    name = type(dataset).__name__
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(f"the data set must be a name, a path, an (x, y) pair or an indexable Dataset, not {name}")
    require_images(len(dataset), name)
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2:
        return from_arrays(dataset.tensors[0], dataset.tensors[1], name)
    with seeded(0):
        store = DatasetStore(name, dataset)
        labels = _labels(dataset)
    images = labelled(name, store, len(labels), labels)
    classes = getattr(dataset, "classes", None)
    if isinstance(classes, list) and images.class_count <= len(classes) and not getattr(dataset, "target_transform", 0):
        return replace(images, classes=[str(name) for name in classes])
    return images
