"""Shares chunks out among workers, and runs a lost worker's chunk again."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from robench import progress
from robench.data.images import ImageSet
from robench.evaluation.chunk import Chunk, ChunkResult, Cost
from robench.execution.resume import code_digest
from robench.execution.runner import Finished, Runner
from robench.execution.worker import ModelPayload

TRIES = 4
"""How many workers may be lost on one chunk, or in one place before any is ready, until that is taken as the cause."""
READ_AHEAD = 2


class WorkerLost(Exception):
    """Its process or its machine has gone."""


class Link(ABC):
    """To one `Worker` in another process."""

    @abstractmethod
    def send(self, request: str, *arguments: Any) -> None: ...

    @abstractmethod
    def receive(self) -> Any:
        """Waits for the answer. Both this and `send` may raise WorkerLost."""

    @abstractmethod
    def end(self) -> None:
        """At once, from any thread."""


@dataclass
class _Task:
    parcel: ModelPayload
    images: ImageSet
    chunk: Chunk
    pixels: np.ndarray | None = None
    losses: int = 0


class Pool:
    """Workers start when first needed, and stay for later attacks and models.

    One thread reads pixels, and one thread a worker takes the next chunk whenever its worker is ready. So a worker
    that is slow to start, or never does, holds nothing up.
    """

    def __init__(self, start: Callable[[int, int], Link], kind: str, size: int) -> None:
        """`start` takes a worker's place in the pool, and how many places are in use."""
        self.start, self.kind, self.size = start, kind, size
        self._links: dict[int, Link] = {}
        self._places = self._abandoned = 0
        self._closed = False
        self._starting = threading.Lock()
        self._room = threading.Semaphore(READ_AHEAD)
        self._unread: SimpleQueue[_Task | None] = SimpleQueue()
        self._ready: SimpleQueue[_Task | None] = SimpleQueue()
        self._news: SimpleQueue[Any] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._in_thread(self._read)

    def run(self, tasks: list[_Task], book: Callable[[Cost], None]) -> Finished:
        """`book` is told what each worker spent on getting ready."""
        wanted = min(len(tasks), self.size)
        for place in range(self._places, wanted):
            self._places += 1
            self._in_thread(self._serve, place, wanted)
        for task in tasks:
            self._unread.put(task)
        left = len(tasks)
        while left:
            match self._next_news():
                case Cost() as cost:
                    book(cost)
                case (Chunk() as chunk, ChunkResult() as result):
                    left -= 1
                    yield chunk, result
                case WorkerLost() as lost:
                    self._abandoned += 1
                    if self._abandoned == self._places:
                        raise RuntimeError(f"no worker could start: {lost}")
                case Exception() as error:
                    raise error
                case message:
                    progress.say(message)

    def close(self) -> None:
        with self._starting:
            self._closed = True
        self._room.release()
        self._unread.put(None)
        for _ in range(self._places):
            self._ready.put(None)
        for link in self._links.values():
            link.end()
        for thread in self._threads:
            thread.join(timeout=5)

    def _next_news(self) -> Any:
        while True:
            # A signal that is delivered to another thread does not wake this one.
            with suppress(Empty):
                return self._news.get(timeout=0.5)

    def _in_thread(self, work: Callable[..., None], *arguments: int) -> None:
        def reporting() -> None:
            try:
                work(*arguments)
            except Exception as error:
                self._news.put(error)

        self._threads.append(threading.Thread(target=reporting, daemon=True))
        self._threads[-1].start()

    def _read(self) -> None:
        while self._room.acquire() and not self._closed and (task := self._unread.get()):
            task.pixels = task.images.read(task.chunk.rows).numpy()
            self._ready.put(task)

    def _serve(self, place: int, places: int) -> None:
        """Keeps a worker in `place`."""
        false_starts = 0
        while True:
            with self._starting:
                if self._closed:
                    return
                link = self._links[place] = self.start(place, places)
            try:
                link.send("ready", code_digest())
                _answer(link)
                false_starts = 0
                self._feed(link)
                return
            except WorkerLost:
                link.end()
                if (false_starts := false_starts + 1) == TRIES:
                    raise

    def _feed(self, link: Link) -> None:
        loaded = None
        while (task := self._ready.get()) and not self._closed:
            self._room.release()
            try:
                if task.parcel is not loaded:
                    link.send("load", loaded := task.parcel)
                    self._news.put(_answer(link))
                link.send("attack", task.chunk, task.pixels)
                task.pixels = None
                self._news.put((task.chunk, _answer(link)))
            except WorkerLost as lost:
                task.losses += 1
                if task.losses == TRIES:
                    raise RuntimeError(f"{TRIES} workers in a row were lost on the same images: {lost}") from lost
                self._news.put(f"A worker was lost ({lost}), so its {len(task.chunk.rows):,} images are run again.")
                self._unread.put(task)
                raise


def _answer(link: Link) -> Any:
    if isinstance(answer := link.receive(), Exception):
        raise answer
    return answer


class PoolRunner(Runner):
    def __init__(self, pool: Pool, parcel: ModelPayload, images: ImageSet) -> None:
        super().__init__(images, pool.kind, pool.size)
        self.pool, self.parcel = pool, parcel

    def run(self, chunks: Sequence[Chunk], advance: progress.Advance) -> Finished:
        for chunk, result in self.pool.run([_Task(self.parcel, self.images, chunk) for chunk in chunks], self._book):
            advance(len(chunk.rows))
            yield chunk, result

    def environment(self) -> dict[str, str]:
        return {"workers": f"up to {self.workers} on {self.kind}"}

    def _book(self, cost: Cost) -> None:
        self.setup += cost
