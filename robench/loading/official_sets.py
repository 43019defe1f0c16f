"""Whether images are the official test set of a data set that RobustBench has results on, in whatever file."""

import hashlib
import re
from pathlib import PurePosixPath

from robench import progress
from robench.data.images import ImageSet
from robench.errors import InputError
from robench.results.attack import OfficialSet

CIFAR_SIZE, CIFAR_SHAPE = 10_000, (3, 32, 32)
CIFAR10_SOURCE_FINGERPRINT = "f63100ea64d00967addc54c25cad46a29e60828338c3a5ee6d905f67bf6c6ec3"
IMAGENET_SIZE, IMAGENET_SUBSET_SIZE = 50_000, 5000
IMAGENET_SUBSET_NAMES = "1e39c9b6956969de8ab3f1f4b2e12465a906bcb0d866d65ac77c08758c2a59f8"
"""The SHA-256 of the sorted file names, without their suffix, of the validation images that RobustBench uses."""


def official_set(images: ImageSet, dataset: object) -> OfficialSet | None:
    """`images` are a whole part, and `dataset` is what the user gave. Resized CIFAR is another benchmark."""
    name = None
    if len(images) == CIFAR_SIZE and images.shape == CIFAR_SHAPE:
        # Of a named set, only the test part has so many images.
        if isinstance(dataset, str) and dataset in ("cifar10", "cifar100"):
            name = dataset
        elif images.source_fingerprint == CIFAR10_SOURCE_FINGERPRINT:
            name = "cifar10"
    elif len(images) in (IMAGENET_SIZE, IMAGENET_SUBSET_SIZE) and _is_imagenet(images):
        name = "imagenet"
    return OfficialSet(name=name, size=len(images)) if name else None


def _is_imagenet(images: ImageSet) -> bool:
    names = sorted(PurePosixPath(file).stem for file in images.files if file)
    if len(images) == IMAGENET_SUBSET_SIZE:
        fits = hashlib.sha256(" ".join(names).encode()).hexdigest() == IMAGENET_SUBSET_NAMES
    else:
        fits = len({name for name in names if re.fullmatch(r"ILSVRC2012_val_\d{8}", name)}) == IMAGENET_SIZE
    # The original photographs differ in size. Corrupted and shrunken copies, which have the same names, do not.
    return fits and not common_size(images)


def common_size(images: ImageSet) -> tuple[int, int] | None:
    try:
        with progress.shown(False):
            return images.store.size
    except InputError:
        return None
