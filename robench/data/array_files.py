"""NumPy's .npy and .npz files. Large ones stay on disk, and nothing in them is ever unpickled."""

import math
import re
import shutil
import struct
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from robench.data.arrays import ArrayStore
from robench.data.images import ImageSet, Parts
from robench.data.labels import LABEL_NAMES, labelled
from robench.data.parts import Opener, arranged, by_columns, by_rows, other_words, part_in
from robench.errors import InputError, blaming

ADVERSARIAL_COMMENT = b"robench adversarial examples, format 1"
IMAGE_NAMES = ("x", "images", "image", "imgs", "data", "inputs")
ROW_NAMES = ("idx", "index", "indices", "rows", "mask")

MAX_BYTES_IN_MEMORY = 2**26
MAX_LABEL_BYTES = 2**29
MAX_INFLATED_BYTES = 2**36

_inflating = threading.Lock()


class StoredArray:
    """An array in a .npy file, or in `member` of a .npz, of which only the header has been read."""

    def __init__(self, path: Path, member: zipfile.ZipInfo | None = None) -> None:
        self.path, self.member = path, member
        self.name = member.filename.removesuffix(".npy") if member else path.name
        self._inflated: IO[bytes] | None = None
        with self._opened() as stream:
            read_header = npy.read_array_header_1_0 if npy.read_magic(stream)[0] == 1 else npy.read_array_header_2_0
            self.shape, self.fortran_order, self.dtype = read_header(stream)
            self.header_bytes = stream.tell()
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        present = (member.file_size if member else path.stat().st_size) - self.header_bytes
        if present < self.nbytes and not self.dtype.hasobject:
            raise InputError(f"{path} is cut short: it has {present:,} of an array's {self.nbytes:,} bytes")

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_inflated": None}

    def load(self, limit: int) -> np.ndarray:
        if self.dtype.hasobject:
            raise InputError(f"{self.path} holds pickled objects: save plain arrays of numbers or text instead")
        if self.nbytes > limit:
            raise InputError(f"{self.path} has an array of {self.nbytes:,} bytes, beyond the limit of {limit:,}")
        with self._opened() as stream:
            return npy.read_array(stream)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        # Mapped afresh each time, since the pages of a long-lived mapping count towards the process's memory.
        file, start = self._bytes_on_disk()
        order = "F" if self.fortran_order else "C"
        with blaming(f"cannot read {self.path}"):
            mapped = np.memmap(file, self.dtype, "r", start + self.header_bytes, self.shape, order)  # type: ignore[call-overload]
        return np.asarray(mapped[rows])

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with blaming(f"cannot read {self.path} as NumPy arrays"), ExitStack() as stack:
            if self.member:
                yield stack.enter_context(stack.enter_context(zipfile.ZipFile(self.path)).open(self.member))
            else:
                yield stack.enter_context(self.path.open("rb"))

    def _bytes_on_disk(self) -> tuple[Path | IO[bytes], int]:
        if not self.member:
            return self.path, 0
        if self.member.compress_type == zipfile.ZIP_STORED:
            with self.path.open("rb") as file:
                file.seek(self.member.header_offset)
                name_bytes, extra_bytes = struct.unpack("<26xHH", file.read(30))
                return self.path, file.tell() + name_bytes + extra_bytes
        with _inflating:
            self._inflated = self._inflated or self._inflate(self.member.file_size)
        return self._inflated, 0

    def _inflate(self, size: int) -> IO[bytes]:
        if size > (limit := min(MAX_INFLATED_BYTES, shutil.disk_usage(tempfile.gettempdir()).free)):
            raise InputError(
                f"{self.path} unpacks to {size:,} bytes, beyond the {limit:,} that {tempfile.gettempdir()} may take: "
                "save it with numpy.savez, which is read in place"
            )
        scratch = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this array)
        with self._opened() as stream:
            shutil.copyfileobj(stream, scratch, 2**20)
        scratch.flush()
        return scratch


def npy_parts(path: Path, labels: Path | None) -> Parts:
    return {"all": partial(_image_set, StoredArray(path), StoredArray(labels or _labels_beside(path)))}


def npz_parts(path: Path) -> Parts:
    with blaming(f"cannot read {path} as NumPy arrays"), zipfile.ZipFile(path) as archive:
        stored = [StoredArray(path, member) for member in archive.infolist() if member.filename.endswith(".npy")]
        adversarial = archive.comment == ADVERSARIAL_COMMENT
    groups: dict[str, dict[str, StoredArray]] = {}
    for array in stored:
        groups.setdefault(part_in(array.name) or "all", {})["_".join(other_words(array.name))] = array
    pairs = {part: pair for part, arrays in groups.items() if (pair := _pair(arrays))}
    if not pairs:
        found = ", ".join(array.name for array in stored) or "none"
        raise InputError(f"{path} needs an array x of images and an array y of labels; its arrays are: {found}")
    every_y = [y for _, y in pairs.values()]
    parts: Parts = {part: partial(_image_set, x, y, every_y, adversarial) for part, (x, y) in pairs.items()}
    if pairs.keys() == {"all"}:
        parts = _divided(path, parts["all"], pairs["all"], groups)
    unlabelled = [
        array.name
        for part in sorted(groups.keys() - {"all", "train", *pairs})
        for array in groups[part].values()
        if len(array.shape) in (3, 4)
    ]
    return arranged(path, parts, unlabelled, [pairs["all"][0].name] if "all" in pairs else [])


def _divided(
    path: Path, opener: Opener, pair: tuple[StoredArray, StoredArray], groups: dict[str, dict[str, StoredArray]]
) -> Parts:
    """One array of images may be divided by others: by `split`, by `is_test`, or by `train_idx` and `test_idx`."""
    count = pair[0].shape[0]
    lists = [
        (part, key, array)
        for part, arrays in groups.items()
        for key, array in arrays.items()
        if len(array.shape) == 1 and array not in pair and not array.dtype.hasobject
    ]
    rows = {}
    for part, key, array in lists:
        if part != "all" and key in ROW_NAMES and array.dtype.kind in "biu":
            values = array.load(MAX_LABEL_BYTES)
            rows[part] = np.flatnonzero(values) if key == "mask" or array.dtype == bool else values.astype(np.int64)
    if rows.keys() == {"train"}:
        rows["test"] = np.setdiff1d(np.arange(count), rows["train"])
    elif rows and "train" not in rows:
        rows["train"] = np.setdiff1d(np.arange(count), np.concatenate(list(rows.values())))
    if rows:
        return by_rows(opener, rows)
    columns = {array.name: array.load(MAX_LABEL_BYTES).tolist() for *_, array in lists if array.shape == (count,)}
    return by_columns(path, opener, columns)


def _pair(arrays: dict[str, StoredArray]) -> tuple[StoredArray, StoredArray] | None:
    """The images and the labels: by their names, or else as the only arrays of such a shape."""

    def find(names: tuple[str, ...], dimensions: tuple[int, ...]) -> StoredArray | None:
        fitting = [array for array in arrays.values() if len(array.shape) in dimensions]
        return next((arrays[name] for name in names if name in arrays), fitting[0] if len(fitting) == 1 else None)

    x, y = find(IMAGE_NAMES, (3, 4)), find(LABEL_NAMES, (1, 2))
    return (x, y) if x and y and x is not y else None


def _labels_beside(path: Path) -> Path:
    image_word = re.compile(f"(?<![a-z])({'|'.join(IMAGE_NAMES)})(?![a-z])", re.IGNORECASE)
    stems = [image_word.sub(word, path.stem) for word in ("y", "Y", "labels", "targets")]
    for stem in [*stems, f"{path.stem}_labels", f"{path.stem}_y", "labels", "y"]:
        if stem != path.stem and path.with_stem(stem).is_file():
            return path.with_stem(stem)
    raise InputError(f"{path} has no labels beside it: name their .npy file with --labels")


def _image_set(
    x: StoredArray, y: StoredArray, every_y: list[StoredArray] | None = None, adversarial: bool = False
) -> ImageSet:
    name = x.path.name
    on_disk = x.nbytes > MAX_BYTES_IN_MEMORY and not x.dtype.hasobject  # `load` refuses objects
    store = ArrayStore(name, x if on_disk else x.load(MAX_BYTES_IN_MEMORY))
    texts = [array.load(MAX_LABEL_BYTES) for array in every_y or () if array.dtype.kind in "US"]
    among = [text for array in texts for text in np.unique(array).astype(str)]
    return replace(labelled(name, store, x.shape[0], y.load(MAX_LABEL_BYTES), among), adversarial=adversarial)
