"""Writes adversarial examples, a batch at a time, in forms that read back as a data set."""

import csv
import shutil
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from PIL import Image
from torch import Tensor

from robench.data.array_files import ADVERSARIAL_COMMENT
from robench.data.images import ImageSet
from robench.data.pictures import FileStore
from robench.data.sources import ADVERSARIAL_TABLE
from robench.data.tables import read_table
from robench.errors import InputError
from robench.files import PathLike, check_writable, replacing, scratch_folder
from robench.outputs import Kind, Output, check_reserved, reserved

TABLE_HEADER = ["file", "label", "format"]
TABLE_FORMAT = 1


class Writer(ABC):
    """Takes float32 N×C×H×W examples for any rows, in any order. A row written again keeps the later example."""

    eight_bit = False
    """Whether the examples must be whole multiples of 1/255."""

    def __init__(self, images: ImageSet, scratch: Path) -> None:
        self.images, self.scratch = images, scratch
        self.written = np.zeros(len(images), bool)

    def write(self, rows: Tensor, x: Tensor) -> None:
        places = np.asarray(rows)
        for row, example in zip(places.tolist(), x.detach().permute(0, 2, 3, 1).numpy(), strict=True):
            self._keep(row, example)
        self.written[places] = True

    @abstractmethod
    def _keep(self, row: int, example: np.ndarray) -> None: ...

    @abstractmethod
    def commit(self, target: Path) -> None: ...


class ArrayWriter(Writer):
    def __init__(self, images: ImageSet, scratch: Path) -> None:
        super().__init__(images, scratch)
        channels, height, width = images.shape
        self.shape = (len(images), height, width, channels)
        self.pixels = scratch / "x"
        self.pixels.touch()

    def _keep(self, row: int, example: np.ndarray) -> None:
        content = example.astype("<f4").tobytes()
        with self.pixels.open("rb+") as file:
            file.seek(row * len(content))
            file.write(content)

    def commit(self, target: Path) -> None:
        with replacing(target) as partial, zipfile.ZipFile(partial, "w") as archive:
            archive.comment = ADVERSARIAL_COMMENT
            with archive.open("x.npy", "w", force_zip64=True) as member, self.pixels.open("rb") as pixels:
                npy.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": self.shape})
                shutil.copyfileobj(pixels, member, 2**20)
            with archive.open("y.npy", "w") as member:
                npy.write_array(member, self.images.labels.numpy())


class PngWriter(Writer):
    """One folder per class, named by the model's index, and a table that keeps the order."""

    eight_bit = True

    def __init__(self, images: ImageSet, scratch: Path) -> None:
        super().__init__(images, scratch)
        self.folder, self.labels = scratch / "new", images.labels.tolist()
        self.label_digits, self.row_digits = len(str(max(self.labels))), len(str(len(images) - 1))

    def _name(self, row: int) -> str:
        return f"{self.labels[row]:0{self.label_digits}}/{row:0{self.row_digits}}.png"

    def _keep(self, row: int, example: np.ndarray) -> None:
        path = self.folder / self._name(row)
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = (example * 255).round().astype(np.uint8)
        Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(path, compress_level=1)

    def commit(self, target: Path) -> None:
        with (self.folder / ADVERSARIAL_TABLE).open("w", encoding="utf-8", newline="") as file:
            rows = ([self._name(row), label, TABLE_FORMAT] for row, label in enumerate(self.labels))
            csv.writer(file).writerows([TABLE_HEADER, *rows])
        check_reserved(target)
        if target.exists():
            target.rename(self.scratch / "old")
        self.folder.rename(target)


def reserved_for_examples(path: PathLike) -> AbstractContextManager[Output]:
    if _is_for_arrays(path):
        return reserved("--save-adversarial", path, Kind("a file of robench's examples", _is_our_archive))
    return reserved("--save-adversarial", path, Kind("a folder of robench's examples", _is_our_folder))


def _is_for_arrays(path: PathLike) -> bool:
    return Path(path).expanduser().resolve().suffix.lower() == ".npz"


@contextmanager
def adversarial_writer(path: PathLike, images: ImageSet) -> Iterator[Writer]:
    """A name that ends in .npz gets arrays, any other a folder of PNGs. It appears only if every row was written."""
    target = Path(path).expanduser().resolve()
    as_arrays = _is_for_arrays(target)
    _require_apart_from_input(target, images)
    if as_arrays:
        check_writable(target)
    else:
        _check_png_folder(target, images)
    # The arrays are on disk twice for a moment; a PNG of noise is as large as its bytes.
    needed = len(images) * int(np.prod(images.shape)) * (8 if as_arrays else 1) / 1e6
    with reserved_for_examples(path), scratch_folder(target.parent) as scratch:
        if needed > (free := shutil.disk_usage(scratch).free / 1e6):
            raise InputError(f"cannot write {target}: it needs {needed:,.0f} MB, and {free:,.0f} MB are free")
        writer = (ArrayWriter if as_arrays else PngWriter)(images, scratch)
        yield writer
        if not writer.written.all():
            raise RuntimeError(f"{np.count_nonzero(~writer.written)} examples never reached {target}")
        writer.commit(target)


def _require_apart_from_input(target: Path, images: ImageSet) -> None:
    folder = images.store.folder if isinstance(images.store, FileStore) else None
    if any(path and path.resolve().is_relative_to(target) for path in (images.path, folder)):
        raise InputError(f"--save-adversarial {target} would overwrite the data set: choose another name")
    if images.path and target.is_relative_to(images.path) and target.suffix.lower() != ".npz":
        raise InputError(f"--save-adversarial {target} would become part of the data set: choose a place outside it")


def _check_png_folder(target: Path, images: ImageSet) -> None:
    if not target.is_dir() and (target.exists() or target.suffix[1:].isalpha()):
        raise InputError(f"--save-adversarial {target}: give a name that ends in .npz, or a folder for PNG files")
    if target.is_mount() or target == Path.cwd():
        raise InputError(f"--save-adversarial {target} cannot be replaced: name a new folder inside it")
    if images.shape[0] not in (1, 3):
        raise InputError(f"a PNG cannot hold {images.shape[0]} channels: save to a .npz file")
    check_writable(target.with_name(f".{target.name}.trial"))


def _is_our_archive(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.comment == ADVERSARIAL_COMMENT and archive.namelist() == ["x.npy", "y.npy"]
    return False


def _is_our_folder(folder: Path) -> bool:
    """An earlier run's folder is replaced, unless someone has put something else in it."""
    table = folder / ADVERSARIAL_TABLE
    rows = [row for _, row in read_table(table)] if table.is_file() else []
    ours = {ADVERSARIAL_TABLE, *(row[0] for row in rows)} if rows[:1] == [TABLE_HEADER] else set()
    for file in folder.rglob("*"):
        if not file.is_dir() and file.relative_to(folder).as_posix() not in ours:
            raise InputError(f"--save-adversarial {folder} holds other files, such as {file.name}: choose a new folder")
    return folder.is_dir()
