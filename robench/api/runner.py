"""Runs chunks of an attack on one model."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from robench.api.subjects import Subject
from robench.attacks.chunk import Chunk, ChunkResult, Cost, attack_chunk
from robench.attacks.probe import Probe
from robench.data.images import ImageSet
from robench.progress import Advance
from robench.runtime.seeding import seeded
from robench.runtime.working_copy import working_copy


@contextmanager
def probing(subject: Subject, device: torch.device, batch_size: int | None = None) -> Iterator[Probe]:
    """The subject's model, checked and sped up on a few of its images."""
    images = subject.images
    count = min(len(images), 16 if images.shape[1] * images.shape[2] <= 64**2 else 4)
    with torch.inference_mode(False), working_copy(subject.classifier, device) as model:
        with seeded(0):
            sample = images.read(torch.linspace(0, len(images) - 1, count).long()).to(device)
            probe = Probe(model, sample, batch_size)
        yield probe


class Runner:
    def __init__(self, probe: Probe, images: ImageSet, setup: Cost) -> None:
        self.probe, self.images, self._unbilled = probe, images, setup

    def run(self, chunks: Sequence[Chunk], advance: Advance) -> Iterator[ChunkResult]:
        """`advance` takes images done. Each chunk's pixels are read while the one before it is attacked."""
        with ThreadPoolExecutor(1) as reader:
            reads = (reader.submit(self.images.read, chunk.rows) for chunk in chunks)
            upcoming = next(reads, None)
            for chunk in chunks:
                assert upcoming
                pixels, upcoming = upcoming.result(), next(reads, None)
                result = attack_chunk(self.probe, chunk, pixels, advance)
                result.clean.cost += self._unbilled
                self._unbilled = Cost()
                yield result


@contextmanager
def local_runner(subject: Subject, device: torch.device, batch_size: int | None) -> Iterator[Runner]:
    started = time.perf_counter()
    with probing(subject, device, batch_size) as probe:
        setup = Cost(probe.passes.forward + subject.check_passes, probe.passes.backward, time.perf_counter() - started)
        yield Runner(probe, subject.images, setup)
