"""Reads the checkpoints of torch before 1.6, which torch 2.16 opens only by running the code that they hold.

Many published models are such files: five pickles, then each storage as its number of values and their bytes.
"""

import os
from typing import Any, BinaryIO

import torch
from torch._weights_only_unpickler import Unpickler
from torch.serialization import MAGIC_NUMBER


def read_legacy_checkpoint(file: BinaryIO) -> Any:
    """What was saved, through the restricted unpickler of `weights_only`. Every tensor's bytes come from the file."""
    room = os.fstat(file.fileno()).st_size
    values: dict[str, torch.Tensor] = {}

    def storage(saved: tuple[Any, ...]) -> torch.storage.TypedStorage:
        nonlocal room
        _, kind, key, _, count, view = saved
        if key not in values:
            room -= count * kind.dtype.itemsize
            if room < 0 or view is not None:
                raise ValueError("its tensors are not the ones that it lists")
            values[key] = torch.zeros(count, dtype=kind.dtype)
        return values[key]._typed_storage()

    def unpickle() -> Any:
        unpickler = Unpickler(file, encoding="latin1")
        unpickler.persistent_load = storage  # type: ignore[method-assign]
        return unpickler.load()

    if unpickle() != MAGIC_NUMBER:
        raise ValueError("torch.save did not write it")
    _version, _system, content, keys = (unpickle() for _ in range(4))
    if sorted(keys) != sorted(values):
        raise ValueError("its tensors are not the ones that it lists")
    for key in keys:
        into = values[key].view(torch.uint8).numpy()
        count = int.from_bytes(file.read(8), "little")
        if count * values[key].itemsize != values[key].untyped_storage().nbytes() or file.readinto(into) != len(into):  # type: ignore[attr-defined]
            raise ValueError("its tensors are incomplete")
    return content
