"""The unit of work that is sent to a worker and kept for resuming, and the results that it gives."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from operator import add, sub

import torch
from torch import Tensor

from robench.attacks.criterion import Criterion
from robench.attacks.findings import Finding
from robench.attacks.model import AttackModel
from robench.progress import Advance
from robench.runtime.allocator import release_freed_memory
from robench.runtime.numerics import reproducible
from robench.runtime.seeding import seeded

Columns = dict[str, Tensor]
"""Named tensors, each with one row per image."""
Gallery = dict[int, Tensor]
"""The clean image, the perturbation and the example of a few rows, as bytes."""


@dataclass(frozen=True)
class Cost:
    forward_passes: int = 0
    backward_passes: int = 0
    seconds: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*map(add, astuple(self), astuple(other)))

    def __sub__(self, other: "Cost") -> "Cost":
        return Cost(*map(sub, astuple(self), astuple(other)))


def spent(models: Sequence[AttackModel]) -> Cost:
    """A meter reading: the difference between two is what the work between them cost."""
    forward = sum(model.passes.forward for model in models)
    backward = sum(model.passes.backward for model in models)
    return Cost(forward, backward, time.perf_counter())


@dataclass
class PerImageResults:
    """Of one chunk, or of all chunks together. Each list has one entry per threat model."""

    clean: Columns
    attacked: list[Columns]
    costs: list[Cost]
    findings: set[Finding] = field(default_factory=set)
    galleries: list[Gallery] = field(default_factory=list)


@dataclass(frozen=True)
class Chunk(ABC):
    """Its fields are everything that decides its results, apart from the model and the pixels."""

    rows: Tensor
    """Which images it covers."""
    criterion: Criterion
    seed: int
    answers: list[Tensor] = field(default_factory=list, kw_only=True)
    """The model's, to a query attack. They are added as it runs, so that an interrupted chunk can go on from them."""

    def run(self, models: Sequence[AttackModel], pixels: Tensor, advance: Advance) -> PerImageResults:
        """There are several `models` only in an ensemble. `advance` takes a number of images just done."""
        release_freed_memory()
        with reproducible(models[0].device), seeded(self.seed), torch.no_grad():
            results = self.evaluate(models, pixels.to(models[0].device), advance)
        for columns in (results.clean, *results.attacked):
            columns.update({name: values.cpu() for name, values in columns.items()})
        return results

    @abstractmethod
    def evaluate(self, models: Sequence[AttackModel], x_clean: Tensor, advance: Advance) -> PerImageResults: ...

    @abstractmethod
    def without_attack(self) -> "Chunk":
        """A cheap chunk with the same `clean` results, which show whether the model has changed."""
