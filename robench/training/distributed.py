"""Training on several processes under `torchrun`. A single process runs the same code without communicating."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from robench.errors import InputError
from robench.runtime.device import pick_device

TIMEOUT = timedelta(hours=2)
"""The others wait while the first process downloads, validates and measures."""


@dataclass(frozen=True)
class Distributed:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def first(self) -> bool:
        """Only the first process reads or writes anything under ROBENCH_HOME, so machines need not share a disk."""
        return self.rank == 0

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each tensor by its mean over the processes, in one message."""
        if self.count == 1 or not tensors:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors]).div_(self.count)
        distributed.all_reduce(flat)
        for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))

    def in_turn[T](self, work: Callable[[], T]) -> T:
        """Runs `work` on the first process and only then on the others, so that a data set is downloaded once."""
        results: list[T] = []
        self.from_first(lambda: results.append(work()))
        return results[0] if results else work()

    def from_first[T](self, work: Callable[[], T]) -> T:
        """Runs `work` on the first process, and gives every process its result, or its input error."""
        if self.count == 1:
            return work()
        message: list[Any] = [None]
        if self.first:
            try:
                message = [work()]
            except InputError as error:
                message = [error]
        distributed.broadcast_object_list(message)
        if isinstance(message[0], InputError):
            raise message[0]
        return message[0]


def is_first_process() -> bool:
    return not _under_torchrun() or os.environ["RANK"] == "0"


def _under_torchrun() -> bool:
    return {"RANK", "LOCAL_RANK", "MASTER_ADDR"} <= os.environ.keys() and int(os.environ.get("WORLD_SIZE", 1)) > 1


@contextmanager
def joining(device_name: str | torch.device | None) -> Iterator[Distributed]:
    device = pick_device(device_name)
    if not _under_torchrun():
        yield Distributed(device)
        return
    if device.type == "mps":
        raise InputError("torchrun cannot share work on mps: use --device cpu, or one process")
    with ExitStack() as stack:
        if device.type == "cuda":
            device = pick_device(f"cuda:{os.environ['LOCAL_RANK']}")
            stack.enter_context(torch.cuda.device(device))
        if not distributed.is_initialized():
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
            stack.callback(distributed.destroy_process_group)
        yield Distributed(device, distributed.get_rank(), distributed.get_world_size())
