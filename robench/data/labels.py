"""Labels as people store them: indices, one-hot rows or names."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from robench.data.images import ImageSet, Store, require_images
from robench.errors import InputError

MAX_CLASSES = 1_000_000

LABEL_NAMES = (
    *("y", "label", "labels", "fine_label", "fine_labels", "target", "targets"),
    *("class", "class_id", "class_name", "category"),
)


def is_number(text: str) -> bool:
    """A longer run of digits, such as a date, is a name."""
    return bool(re.fullmatch(r"-?\d{1,6}(\.\d*)?([eE]\+\d+)?", text))


def labelled(name: str, store: Store, count: int, labels: Any, among: Iterable[Any] | None = None) -> ImageSet:
    """`among` holds the labels of all the data set's parts, so that a name gets one index in each of them."""
    require_images(count, name)
    values = np.asarray(labels)
    if values.ndim == 0 or len(values) != count:
        raise InputError(f"{name} has {count} images but {len(values) if values.ndim else 'no list of'} labels")
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.dtype.kind in "USO" and values.ndim == 1:
        texts = [text.strip() for text in values.astype(str).tolist()]
        names = sorted({*texts, *(str(text).strip() for text in among or ())})
        if not all(map(is_number, set(texts))):
            places = {text: place for place, text in enumerate(names)}
            return ImageSet(name, store, torch.tensor([places[text] for text in texts]), names, numbered=False)
        values = np.array([float(text) for text in texts])
    return ImageSet(name, store, torch.from_numpy(_indices(name, values)))


def _indices(name: str, values: np.ndarray) -> np.ndarray:
    if values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
        values = values.argmax(1)
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise InputError(f"{name} needs one class per image, but its labels are {values.dtype} of shape {values.shape}")
    values = values.astype(np.float64)
    if len(wrong := np.flatnonzero(~((values >= 0) & (values < MAX_CLASSES) & (values == values.round())))):
        raise InputError(
            f"image {wrong[0]} of {name} has the label {values[wrong[0]]:g}: "
            f"labels are whole numbers from 0, below {MAX_CLASSES:,}"
        )
    return values.astype(np.int64)


def find_column(headers: Sequence[str], wanted: Sequence[str]) -> int | None:
    """The place of the header that comes first in `wanted`, however it is capitalised or spaced."""
    plain = [re.sub(r"[\W_]", "", header.lower()) for header in headers]
    return next((plain.index(key) for name in wanted if (key := name.replace("_", "")) in plain), None)
