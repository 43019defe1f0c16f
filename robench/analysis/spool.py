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
    """A list of float32 tensors that can be read again and again. Several spools may share one file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._places: list[tuple[int, torch.Size]] = []

    def append(self, tensor: Tensor) -> None:
        self._places.append((self._file.seek(0, 2), tensor.shape))
        self._file.write(tensor.detach().to("cpu", torch.float32).contiguous().numpy().data)

    def __iter__(self) -> Iterator[Tensor]:
        for offset, shape in self._places:
            tensor = torch.empty(shape, dtype=torch.float32, device="cpu")
            self._file.seek(offset)
            self._file.readinto(tensor.numpy().data)  # type: ignore[attr-defined]
            yield tensor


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
