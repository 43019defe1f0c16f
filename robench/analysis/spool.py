"""Tensors parked on disk between two passes, so that memory does not grow with their number."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import torch
from torch import Tensor

from robench.errors import InputError


class Spool:
    """A float32 column in chunks, which can be read again and again. Several spools may share one file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._chunks: list[tuple[Tensor, int, torch.Size]] = []

    def add(self, rows: Tensor, values: Tensor) -> None:
        self._chunks.append((rows, self._file.seek(0, 2), values.shape))
        self._file.write(values.contiguous().numpy().data)

    def items(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Rows and their values, in an order that does not depend on which chunk finished first."""
        for rows, offset, shape in sorted(self._chunks, key=lambda chunk: int(chunk[0][0])):
            values = torch.empty(shape, dtype=torch.float32, device="cpu")
            self._file.seek(offset)
            self._file.readinto(values.numpy().data)  # type: ignore[attr-defined]
            yield rows, values

    def __iter__(self) -> Iterator[Tensor]:
        return (values for _, values in self.items())


@contextmanager
def spool_file(values: int) -> Iterator[IO[bytes]]:
    """A file that vanishes afterwards. Fails now, not hours in, if it cannot hold this many values."""
    folder = tempfile.gettempdir()
    if (free := shutil.disk_usage(folder).free) < 4 * values:
        raise InputError(
            f"this needs {4 * values / 1e9:.1f} GB of scratch space, and {folder} has {free / 1e9:.1f}: "
            "lower --samples, or set TMPDIR to a larger disk"
        )
    with tempfile.TemporaryFile() as file:
        yield file
