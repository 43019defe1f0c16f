"""Well-known data sets, in the layouts that torchvision gives them under a data root.

The files are read directly: importing torchvision, and its checksums of the training files, would cost seconds per run.
"""

import gzip
import pickle
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from robench.data.arrays import from_arrays
from robench.data.folders import class_folders, class_names
from robench.data.images import ImageSet, Parts
from robench.data.labels import labelled
from robench.data.pictures import FileStore
from robench.data.sampling import stratified_split
from robench.errors import blaming

DEFAULT = "digits"


def _digits(root: Path, part: str) -> ImageSet:
    # Importing scikit-learn takes fifty times as long as reading its table.
    package = Path(str(getattr(find_spec("sklearn"), "origin", ""))).parent
    table = np.loadtxt(package / "datasets/data/digits.csv.gz", np.uint8, delimiter=",")
    test, train = stratified_split(torch.from_numpy(table[:, 64]).long(), [len(table) // 5])
    table = table[train if part == "train" else test]
    images = from_arrays((table[:, :64] * (255 / 16)).round().astype(np.uint8).reshape(-1, 8, 8), table[:, 64])
    images.store.channels_are_convertible = True
    return images


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return super().find_class(module.replace("numpy.core", "numpy._core"), name)
        if (module, name) == ("_codecs", "encode"):
            return str.encode
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def _unpickled(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = _ArraysOnly(file, encoding="latin1").load()
    return {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}


def _cifar(folder: Path, files: list[str], meta: str, prefix: str) -> ImageSet:
    batches = [_unpickled(folder / file) for file in files]
    x = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
    images = from_arrays(x, np.concatenate([batch[f"{prefix}labels"] for batch in batches]))
    return replace(images, classes=np.array(_unpickled(folder / meta)[f"{prefix}label_names"]).astype(str).tolist())


def _cifar10(root: Path, part: str) -> ImageSet:
    files = [f"data_batch_{number}" for number in range(1, 6)] if part == "train" else ["test_batch"]
    return _cifar(root / "cifar-10-batches-py", files, "batches.meta", "")


def _cifar100(root: Path, part: str) -> ImageSet:
    return _cifar(root / "cifar-100-python", [part], "meta", "fine_")


def _mnist(root: Path, part: str) -> ImageSet:
    def read(kind: str, dimensions: int) -> np.ndarray:
        path = root / "MNIST/raw" / f"{'train' if part == 'train' else 't10k'}-{kind}-idx{dimensions}-ubyte"
        content = path.read_bytes() if path.exists() else gzip.decompress(path.with_suffix(".gz").read_bytes())
        shape = np.frombuffer(content, ">i4", dimensions, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape.tolist())

    return from_arrays(read("images", 3), read("labels", 1))


def _matlab(path: Path) -> dict[str, np.ndarray]:
    from scipy.io import loadmat

    with path.open("rb") as file:
        return loadmat(file)


def _svhn(root: Path, part: str) -> ImageSet:
    content = _matlab(root / f"{part}_32x32.mat")
    return from_arrays(content["X"].transpose(3, 0, 1, 2), content["y"] % 10)  # the digit 0 is filed as 10


def _imagenette(root: Path, part: str) -> ImageSet:
    for version in ("imagenette2", "imagenette2-320", "imagenette2-160"):
        folder = root / version / ("train" if part == "train" else "val")
        if folder.is_dir() and (classes := class_names(folder)):
            return class_folders(folder, part, classes).open(classes)
    raise FileNotFoundError(root / "imagenette2-320")


def _flowers102(root: Path, part: str) -> ImageSet:
    folder = root / "flowers-102"
    numbers = _matlab(folder / "setid.mat")[{"train": "trnid", "validation": "valid", "test": "tstid"}[part]].ravel()
    labels = _matlab(folder / "imagelabels.mat")["labels"].ravel()[numbers - 1] - 1
    store = FileStore("flowers102", (folder / "jpg").resolve(strict=True), [f"image_{n:05d}.jpg" for n in numbers])
    return labelled("flowers102", store, len(labels), labels)


READERS: dict[str, Callable[[Path, str], ImageSet]] = {
    "digits": _digits,
    "cifar10": _cifar10,
    "cifar100": _cifar100,
    "mnist": _mnist,
    "svhn": _svhn,
    "imagenette": _imagenette,
    "flowers102": _flowers102,
}


def known_name(text: str) -> str | None:
    """CIFAR-10 is cifar10."""
    name = text.strip().lower().replace("-", "").replace("_", "")
    return name if name in READERS else None


def named_parts(name: str, root: Path) -> Parts:
    parts = ("train", "validation", "test") if name == "flowers102" else ("train", "test")
    return {part: partial(_open, name, part, root) for part in parts}


def is_downloaded(name: str, root: Path) -> bool:
    """Whether it opens without a download."""
    with blaming(f"cannot read {name} in {root}"):
        try:
            return all(READERS[name](root, part) for part in named_parts(name, root))
        except FileNotFoundError:
            return False


def _open(name: str, part: str, root: Path) -> ImageSet:
    with blaming(f"cannot read {name} in {root}"):
        try:
            images = READERS[name](root, part)
        except FileNotFoundError:
            from robench.data.download import download

            download(name, part, root)
            images = READERS[name](root, part)
    return replace(images, name=name)
