"""Shares chunks out among workers, and runs a lost worker's chunk again."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from itertools import islice
from operator import length_hint
from typing import Any, Protocol

import numpy as np

from robench import progress
from robench.execution.chunk import Chunk
from robench.execution.runner import Finished, Runner
from robench.execution.worker import ModelPayload

TRIES = 4
"""How many workers may be lost on one chunk, or in one slot before any is ready, until that is taken as the cause."""


class RemoteWorker(Protocol):
    def submit(self, request: str, *arguments: Any) -> Future[Any]:
        """Calls `Worker.answer`. The future fails only if the worker is lost."""

    def kill(self) -> None: ...


@dataclass(eq=False)
class _Job:
    chunk: Any
    pixels: np.ndarray
    losses: int = 0


@dataclass
class _Slot:
    worker: RemoteWorker
    failed_starts: int = 0
    payload: ModelPayload | None = None
    """What the worker has loaded, or is loading."""
    future: Future[Any] | None = None
    job: _Job | None = None


@dataclass
class Pool:
    """Workers start when first needed, and stay for later attacks and models."""

    start: Callable[[int, int], RemoteWorker]
    """Takes the index of a slot, and how many slots are in use."""
    device_type: str
    size: int
    slots: list[_Slot] = field(default_factory=list)

    def close(self) -> None:
        for slot in self.slots:
            slot.worker.kill()


@dataclass
class PoolRunner(Runner):
    """A worker gets a chunk only once it has loaded the model, so one that is slow to start holds nothing up."""

    pool: Pool
    payload: ModelPayload

    def run[C: Chunk](self, chunks: Iterable[C], advance: progress.Advance) -> Finished[C]:
        slots, wanted = self.pool.slots, min(length_hint(chunks, 1), self.pool.size)
        slots += [_Slot(self.pool.start(index, wanted)) for index in range(len(slots), wanted)]
        unread = (_Job(chunk, self.images.read(chunk.rows).numpy()) for chunk in chunks)
        waiting = deque(islice(unread, 1))
        while waiting or any(slot.job for slot in slots):
            for slot in slots:
                if slot.future or slot.failed_starts == TRIES:
                    continue
                if slot.payload is not self.payload:
                    slot.payload, slot.future = self.payload, slot.worker.submit("load", self.payload)
                elif waiting:
                    slot.job = waiting.popleft()
                    slot.future = slot.worker.submit("run", slot.job.chunk, slot.job.pixels)
                    waiting.extend(islice(unread, 0 if waiting else 1))
            # With a timeout, since a signal that is delivered to another thread does not wake this one.
            wait([slot.future for slot in slots if slot.future], 0.5, FIRST_COMPLETED)
            for index, slot in enumerate(slots):
                if not (slot.future and slot.future.done()):
                    continue
                future, job = slot.future, slot.job
                slot.future = slot.job = None
                if error := future.exception():
                    self._replace_worker(index, job, error)
                    if job:
                        waiting.append(job)
                elif isinstance(answer := future.result(), Exception):
                    raise answer
                elif job:
                    advance(len(job.chunk.rows))
                    yield job.chunk, answer
                else:
                    slot.failed_starts = 0
                    self.setup_cost += answer

    def _replace_worker(self, index: int, job: _Job | None, error: BaseException) -> None:
        slots, slot = self.pool.slots, self.pool.slots[index]
        cause = " ".join(str(error).split())
        if job:
            job.losses += 1
            if job.losses == TRIES:
                raise RuntimeError(f"{TRIES} workers in a row were lost on the same images: {cause}")
            progress.say(f"A worker was lost, so its {len(job.chunk.rows):,} images are run again.")
        else:
            slot.failed_starts += 1
            if all(one.failed_starts == TRIES for one in slots):
                raise RuntimeError(f"no worker could start: {cause}")
        if slot.failed_starts < TRIES:
            slot.worker.kill()
            slot.worker, slot.payload = self.pool.start(index, len(slots)), None
