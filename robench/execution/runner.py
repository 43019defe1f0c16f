"""Runs chunks on one model, or on one ensemble."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest

import torch
from torch import Tensor, nn

from robench.attacks.masking.diagnostics import Diagnostics
from robench.attacks.model import AttackModel
from robench.attacks.threats import Ball, Threat
from robench.data.images import ImageSet
from robench.execution.chunk import Chunk, Cost, PerImageResults, spent
from robench.progress import Advance
from robench.runtime.numerics import reproducible
from robench.runtime.seeding import seeded
from robench.runtime.working_copy import working_copy

type Finished[C: Chunk] = Iterator[tuple[C, PerImageResults]]
CHUNK_VALUES = {"cpu": 2**22, "cuda": 2**26}
CHUNK_IMAGES = {"cpu": 1000, "cuda": 10_000}
"""The most that a chunk holds on each type of device."""


def chunk_size(images: ImageSet, device_type: str) -> int:
    kind = "cuda" if device_type == "cuda" else "cpu"
    return min(max(CHUNK_VALUES[kind] // math.prod(images.shape), 32), CHUNK_IMAGES[kind])


@dataclass(frozen=True)
class ModelSetup:
    """What it takes to turn a classifier into an AttackModel, in this process or in a worker."""

    sample: Tensor
    """A few clean images, for the diagnostics."""
    batch_size: int | None
    threats: Sequence[Threat]

    @classmethod
    def of(cls, images: ImageSet, batch_size: int | None, threats: Sequence[Threat] = ()) -> "ModelSetup":
        count = min(len(images), 16 if images.shape[1] * images.shape[2] <= 64**2 else 4)
        return cls(images.read(torch.linspace(0, len(images) - 1, count).long()), batch_size, threats)

    @contextmanager
    def prepared(
        self, classifiers: Sequence[nn.Module], device: torch.device, diagnostics: Sequence[Diagnostics | None] = ()
    ) -> Iterator[tuple[list[AttackModel], Cost]]:
        """The models, and what they cost to prepare."""
        started, models = Cost(seconds=time.perf_counter()), []
        with ExitStack() as stack:
            for classifier, known in zip_longest(classifiers, diagnostics):
                # No mode is held over the yield: one that the garbage collector ends would upset unrelated code.
                with reproducible(device), seeded(0):
                    copy = stack.enter_context(working_copy(classifier, device))
                    models.append(AttackModel(copy, self.sample.to(device), self.batch_size, known))
                    # It picks a precision on first meeting a threat. In a chunk, a resumed run would count that twice.
                    for threat in self.threats:
                        if isinstance(threat, Ball):
                            models[-1].scorer(threat)
            yield models, spent(models) - started
            models.clear()


@dataclass
class Runner(ABC):
    images: ImageSet
    device_type: str
    workers: int
    setup_cost: Cost = field(default_factory=Cost, kw_only=True)

    @abstractmethod
    def run[C: Chunk](self, chunks: Iterable[C], advance: Advance) -> Finished[C]:
        """Yields each chunk as soon as it is done, in any order."""

    def take_setup_cost(self) -> Cost:
        """What preparing the model has cost since the last call, so that only one result includes it."""
        cost, self.setup_cost = self.setup_cost, Cost()
        return cost


@dataclass
class LocalRunner(Runner):
    models: list[AttackModel]

    def run[C: Chunk](self, chunks: Iterable[C], advance: Advance) -> Finished[C]:
        """Each chunk's pixels are read while the one before it runs."""
        with ThreadPoolExecutor(1) as reader:
            reads = ((chunk, reader.submit(self.images.read, chunk.rows)) for chunk in chunks)
            upcoming = next(reads, None)
            while upcoming:
                chunk, pixels = upcoming
                upcoming = next(reads, None)
                yield chunk, chunk.run(self.models, pixels.result(), advance)
