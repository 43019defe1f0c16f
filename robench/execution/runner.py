"""Runs chunks of an attack on one model."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from robench.attacks.masking.diagnostics import Diagnostics
from robench.attacks.model import AttackModel
from robench.attacks.threats import Ball, Threat
from robench.data.images import ImageSet
from robench.evaluation.chunk import Chunk, ChunkResult, Cost, attack_chunk
from robench.loading.model_and_data import ModelAndData
from robench.progress import Advance
from robench.runtime.seeding import seeded
from robench.runtime.working_copy import working_copy

Finished = Iterator[tuple[Chunk, ChunkResult]]


@contextmanager
def probing(
    loaded: ModelAndData, device: torch.device, batch_size: int | None = None, diagnostics: Diagnostics | None = None
) -> Iterator[AttackModel]:
    """The subject's model, checked and sped up on a few of its images."""
    with probing_on(probe_sample(loaded.images), loaded.classifier, device, batch_size, diagnostics=diagnostics) as (
        probe,
        _,
    ):
        yield probe


def probe_sample(images: ImageSet) -> Tensor:
    count = min(len(images), 16 if images.shape[1] * images.shape[2] <= 64**2 else 4)
    with torch.inference_mode(False), seeded(0):
        return images.read(torch.linspace(0, len(images) - 1, count).long())


@contextmanager
def probing_on(
    sample: Tensor,
    classifier: nn.Module,
    device: torch.device,
    batch_size: int | None,
    threats: Sequence[Threat] = (),
    diagnostics: Diagnostics | None = None,
) -> Iterator[tuple[AttackModel, Cost]]:
    """The probe, and what it cost to make."""
    started = time.perf_counter()
    with ExitStack() as held:
        # No mode of torch's is held over the yield: one that the garbage collector ends would upset unrelated code.
        with torch.inference_mode(False), seeded(0):
            model = held.enter_context(working_copy(classifier, device))
            probe = AttackModel(model, sample.to(device), batch_size, diagnostics)
            # It picks a precision on first meeting a threat. Left to a chunk, a resumed run would count that twice.
            for ball in (threat for threat in threats if isinstance(threat, Ball)):
                probe.scorer(ball)
        yield probe, Cost(probe.passes.forward, probe.passes.backward, time.perf_counter() - started)


class Runner(ABC):
    def __init__(self, images: ImageSet, kind: str, workers: int) -> None:
        self.images, self.workers = images, workers
        self.kind = kind
        """Of device: cpu, cuda or mps."""
        self.setup = Cost()
        """Spent on getting ready, and not yet booked to any result."""

    @abstractmethod
    def run(self, chunks: Sequence[Chunk], advance: Advance) -> Finished:
        """Yields each chunk as soon as it is done, in any order. `advance` takes images done."""

    def environment(self) -> dict[str, str]:
        """What a record should say about where it was made, beyond this process's own device."""
        return {}


class LocalRunner(Runner):
    def __init__(self, probe: AttackModel, images: ImageSet, setup: Cost) -> None:
        super().__init__(images, probe.device.type, workers=1)
        self.probe, self.setup = probe, setup

    def run(self, chunks: Sequence[Chunk], advance: Advance) -> Finished:
        """Each chunk's pixels are read while the one before it is attacked."""
        with ThreadPoolExecutor(1) as reader:
            reads = (reader.submit(self.images.read, chunk.rows) for chunk in chunks)
            upcoming = next(reads, None)
            for chunk in chunks:
                assert upcoming
                pixels, upcoming = upcoming.result(), next(reads, None)
                yield chunk, attack_chunk(self.probe, chunk, pixels, advance)


@contextmanager
def local_runner(
    loaded: ModelAndData, device: torch.device, batch_size: int | None, threats: Sequence[Threat]
) -> Iterator[Runner]:
    with probing_on(probe_sample(loaded.images), loaded.attacked, device, batch_size, threats) as (probe, setup):
        yield LocalRunner(probe, loaded.images, setup)
