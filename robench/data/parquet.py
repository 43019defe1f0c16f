"""Parquet files as Hugging Face writes them: a column of encoded images and a column of labels."""

import json
import re
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from robench.data.images import ImageSet, Parts
from robench.data.labels import LABEL_NAMES, find_column, labelled
from robench.data.parts import arranged, by_columns, part_in
from robench.data.pictures import PictureStore, read_picture_file, require_small
from robench.errors import InputError, blaming
from robench.extras import import_extra

_spooling = threading.Lock()


class ParquetStore(PictureStore):
    """Parquet cannot seek to a row, so a row group's images are copied to a scratch file when one is first wanted."""

    def __init__(self, name: str, column: str, groups: Sequence[tuple[Path, int, int]]) -> None:
        """`groups` has the file, number and length of each row group."""
        self.starts = np.cumsum([0, *(length for *_, length in groups)])
        super().__init__(name, int(self.starts[-1]))
        self.column, self.groups = column, groups
        self._scratch: IO[bytes] | None = None
        self._offsets: dict[int, np.ndarray] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_scratch": None, "_offsets": {}}

    def encoded(self, row: int) -> bytes:
        group = int(np.searchsorted(self.starts, row, "right")) - 1
        with _spooling:
            self._scratch = self._scratch or tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this store)
            if group not in self._offsets:
                self._offsets[group] = self._spool(group, self._scratch)
            start, end = self._offsets[group][row - self.starts[group] :][:2]
            self._scratch.seek(start)
            return self._scratch.read(end - start)

    def describe(self, row: int) -> str:
        return f"in row {row} of {self.name}"

    def _spool(self, group: int, scratch: IO[bytes]) -> np.ndarray:
        path, number, length = self.groups[group]
        offsets = [scratch.seek(0, 2)]
        with _opened(path) as file:
            require_small(file.metadata.row_group(number).total_byte_size // length, f"an image of {path}")
            for batch in file.iter_batches(16, [number], [self.column], use_threads=False):
                for cell in batch.column(0).to_pylist():
                    if isinstance(cell, dict):
                        cell = cell.get("bytes") or (cell.get("path") and read_picture_file(path.parent / cell["path"]))
                    require_small(len(cell or b""), f"an image of {path}")
                    offsets.append(offsets[-1] + scratch.write(cell or b""))
        return np.array(offsets)


def parquet_parts(root: Path, files: Sequence[Path]) -> Parts:
    """`root` is the one file, or the folder that holds them all."""
    groups: dict[str, list[Path]] = {}
    for file in files:
        names = () if file == root else reversed(file.relative_to(root).parts)
        groups.setdefault(next(filter(None, map(part_in, names)), "all"), []).append(file)
    unlabelled = []
    if len(groups) > 1 and "test" in groups and not _has_labels(groups["test"][0]):
        unlabelled = [groups.pop("test")[0].name]
    labelled_files = [file for group in groups.values() for file in group]
    parts: Parts = {part: partial(_image_set, root.name, group, labelled_files) for part, group in groups.items()}
    if groups.keys() == {"all"}:
        parts = by_columns(root, parts["all"], _other_columns(groups["all"]))
    return arranged(root, parts, unlabelled, [file.name for file in groups.get("all", ()) if len(groups) > 1])


def _has_labels(path: Path) -> bool:
    """Hugging Face gives -1 for the labels that a competition keeps secret."""
    names = _schema(path).names
    label = find_column(names, LABEL_NAMES)
    return label is not None and any(value not in (None, -1) for value in _column([path], names[label]))


def _other_columns(files: Sequence[Path]) -> dict[str, list[Any]]:
    """The columns that could give each image's part: text, flags and whole numbers."""
    schema = _schema(files[0])
    label = find_column(schema.names, LABEL_NAMES)
    plain = re.compile(r"(large_)?string|bool|u?int\d+|dictionary<values=(large_)?string.*")
    names = [field.name for place, field in enumerate(schema) if place != label and plain.fullmatch(str(field.type))]
    return {name: _column(files, name) for name in names}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    parquet = import_extra("pyarrow.parquet", "parquet")
    with (
        blaming(f"cannot read {path} as parquet"),
        parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file,
    ):
        yield file


def _schema(path: Path) -> Any:
    with _opened(path) as file:
        return file.schema_arrow


def _column(files: Sequence[Path], name: str) -> list[Any]:
    values = []
    for path in files:
        with _opened(path) as file:
            values += file.read([name]).to_pydict().get(name, [])
    return values


def _image_set(name: str, files: Sequence[Path], every_file: Sequence[Path]) -> ImageSet:
    schema = _schema(files[0])
    pictures = [field.name for field in schema if "binary" in str(field.type)]
    label = find_column(schema.names, LABEL_NAMES)
    if not pictures or label is None:
        raise InputError(f"{files[0]} needs a column of images and one named label; it has: {', '.join(schema.names)}")
    label_column = schema.names[label]
    groups = []
    for path in files:
        with _opened(path) as file:
            groups += [(path, n, file.metadata.row_group(n).num_rows) for n in range(file.num_row_groups)]
    store = ParquetStore(name, pictures[find_column(pictures, ("image", "img")) or 0], groups)
    labels = _column(files, label_column)
    among = _column(every_file, label_column) if labels and isinstance(labels[0], str) else None
    if None in (among or labels):
        raise InputError(f"an image of {name} has no label")
    images = labelled(name, store, store.count, labels, among)
    with blaming(f"cannot read the class names in {files[0]}"):
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        names = described.get("info", {}).get("features", {}).get(label_column, {}).get("names")
    return replace(images, classes=names) if names and images.numbered and images.class_count <= len(names) else images
