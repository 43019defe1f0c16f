"""One attack on one chunk of images at every ε: the unit of work that is resumed and shared out."""

import time
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, fields, replace
from operator import add, sub

import torch
from torch import Tensor

from robench.attacks.base import Attack, AttackLog, Problem
from robench.attacks.criterion import Criterion
from robench.attacks.findings import Finding
from robench.attacks.model import AttackModel
from robench.attacks.threats import Linf, Threat
from robench.evaluation import judge
from robench.evaluation.eight_bits import round_examples
from robench.progress import Advance
from robench.runtime.seeding import seeded
from robench.runtime.tuning import release_freed_memory


@dataclass(frozen=True)
class Chunk:
    """Everything that decides a chunk's result, apart from the model and the pixels."""

    attack: Attack
    threats: Sequence[Threat]
    """By rising ε."""
    rows: Tensor
    criterion: Criterion
    seed: int
    nested: bool = False
    """Go from the largest ε down, and take what survives one ε to survive the smaller ones."""
    rechecks: int = 0
    known: frozenset[Finding] = frozenset()
    """What other chunks found out about the model."""
    keep_examples: bool = False
    eight_bits: bool = False


@dataclass(frozen=True)
class Cost:
    forward_passes: int = 0
    backward_passes: int = 0
    seconds: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*map(add, astuple(self), astuple(other)))

    def __sub__(self, other: "Cost") -> "Cost":
        return Cost(*map(sub, astuple(self), astuple(other)))


@dataclass
class PerImageResults:
    """The judge's rulings at one ε. Each tensor has one value an image."""

    correct: Tensor
    hit: Tensor
    confidence: Tensor
    pixel_distance: Tensor
    distance: Tensor
    part: Tensor
    """Which of the attack's parts made the example."""
    out_of_reach: Tensor
    """Sieve's first rounds left the image far from breaking."""
    rechecked: Tensor
    cost: Cost = field(default_factory=Cost)

    @classmethod
    def of(cls, correct: Tensor, **values: Tensor | None) -> "PerImageResults":
        """Whatever is not given is zero."""
        names = [one.name for one in fields(cls) if one.name not in ("correct", "cost")]
        given = {name: value.to(correct, copy=True) for name, value in values.items() if value is not None}
        return cls(correct.clone(), **{name: given.get(name, torch.zeros_like(correct)) for name in names})  # type: ignore[arg-type]

    def keep_worse(self, rows: Tensor, other: "PerImageResults", on_a_tie: Tensor | bool = False) -> Tensor:
        """Takes those of `other`'s rulings on `rows` that are worse for the model, and returns which."""
        mine, theirs = judge.harm(self.correct[rows], self.hit[rows]), judge.harm(other.correct, other.hit)
        worse = (theirs > mine) | ((theirs == mine) & on_a_tie)
        rechecked = torch.maximum(self.rechecked[rows], other.rechecked)
        for name, values in per_image_values(other).items():
            getattr(self, name)[rows[worse]] = values[worse]
        self.rechecked[rows] = rechecked
        return worse


@dataclass
class ChunkResult:
    rows: Tensor
    clean: PerImageResults
    attacked: list[PerImageResults]
    """One for each of the chunk's threats."""
    findings: set[Finding] = field(default_factory=set)
    examples: Tensor | None = None
    """At the largest ε."""
    examples_correct: Tensor | None = None
    """Differs from the last tally only if the examples were rounded to 8 bits."""


def attack_chunk(
    model: AttackModel, chunk: Chunk, pixels: Tensor, advance: Advance = lambda share: None
) -> ChunkResult:
    """`advance` is told how many images' worth of work was just done."""
    release_freed_memory()
    with seeded(chunk.seed), torch.inference_mode(False), torch.no_grad():
        return _ChunkRun(model, chunk, pixels.to(model.device), advance).result()


class _ChunkRun:
    def __init__(self, model: AttackModel, chunk: Chunk, x_clean: Tensor, advance: Advance) -> None:
        self.model, self.chunk, self.x_clean, self.advance = model, chunk, x_clean, advance
        self.criterion = chunk.criterion.to(model.device)
        self.log = AttackLog(model.diagnostics.findings | chunk.known, chunk.rechecks)
        self._meter = self._read_meter()
        # To reject a clean image is to get it wrong.
        self.clean = judge.rule(model, x_clean, replace(self.criterion, reject=None), self.log.findings)

    def result(self) -> ChunkResult:
        chunk, clean = self.chunk, self._untouched()
        self._charge(clean)
        tallies = [self._untouched() for _ in chunk.threats]
        examples = self.x_clean.clone() if chunk.keep_examples else None
        if self._sweep(tallies, examples):
            self._sweep(tallies, examples)

        result = ChunkResult(chunk.rows, _on_cpu(clean), [_on_cpu(tally) for tally in tallies], self.log.findings)
        if examples is not None:
            result.examples_correct = result.attacked[-1].correct
            if chunk.eight_bits:
                examples, correct = round_examples(self._job(chunk.threats[-1]), examples, tallies[-1].hit)
                result.examples_correct = correct.cpu()
                self._charge(result.attacked[-1])
            result.examples = examples.cpu()
        return result

    def _sweep(self, tallies: list[PerImageResults], examples: Tensor | None) -> bool:
        """Attacks at every ε. Returns whether it escalated only part-way, so that earlier ε need another sweep."""
        # An image that is wrong already, or is of the target class, has nothing to break.
        wanted = self.clean.correct > 0
        if self.criterion.targets is not None:
            wanted &= self.criterion.targets != self.criterion.labels
        escalated = []
        for index in sorted(range(len(tallies)), reverse=self.chunk.nested):
            self._attack(index, wanted.nonzero()[:, 0], tallies, examples)
            self._charge(tallies[index])
            escalated.append(Finding.ESCALATED in self.log.findings)
            # Going down, only what broke can break again. Going up, only what stood needs another try.
            wanted &= tallies[index].hit > 0 if self.chunk.nested else tallies[index].hit < 1
        return escalated[-1] and not escalated[0]

    def _attack(self, index: int, images: Tensor, tallies: list[PerImageResults], examples: Tensor | None) -> None:
        threat, share, reported = self.chunk.threats[index], len(self.x_clean) / len(tallies), 0.0

        def advance(part: float) -> None:
            nonlocal reported
            part = min(part, 1 - reported)
            reported += part
            self.advance(part * share)

        if len(images) and threat.eps > 0:
            problem = replace(self._job(threat), advance=advance).subset(images)
            self.log.findings |= self.model.findings_on(problem.x_clean)
            x = judge.admit(threat, self.chunk.attack.run(problem), problem.x_clean, self.log.findings)
            self.log.findings |= self.model.findings_on(x)
            ruling = judge.rule(self.model, x, problem.criterion, self.log.findings)
            found = PerImageResults.of(
                ruling.correct,
                hit=ruling.hit,
                confidence=ruling.confidence,
                pixel_distance=Linf(threat.eps).distance(x, problem.x_clean),
                distance=threat.distance(x, problem.x_clean),
                part=self.log.part,
                out_of_reach=self.log.out_of_reach,
            )
            # An example is one at every larger ε too, which is why the curve never rises.
            for tally in tallies[index:]:
                # A failed attack is no worse than the clean image, and is still the example to keep.
                worse = tally.keep_worse(images, found, on_a_tie=found.distance >= tally.distance[images])
            if self.log.rechecked is not None:
                tallies[index].rechecked[images[self.log.rechecked]] = 1
            if examples is not None:
                examples[images[worse]] = x[worse]
        advance(1)

    def _job(self, threat: Threat) -> Problem:
        return Problem(self.model, threat, self.x_clean, self.criterion, self.clean.scores, self.log)

    def _untouched(self) -> PerImageResults:
        return PerImageResults.of(self.clean.correct, hit=self.clean.hit, confidence=self.clean.confidence)

    def _read_meter(self) -> Cost:
        return Cost(self.model.passes.forward, self.model.passes.backward, time.perf_counter())

    def _charge(self, tally: PerImageResults) -> None:
        """Books everything spent since the last call to `tally`."""
        before, self._meter = self._meter, self._read_meter()
        tally.cost += self._meter - before


def per_image_values(tally: PerImageResults) -> dict[str, Tensor]:
    return {name: value for name, value in vars(tally).items() if isinstance(value, Tensor)}


def _on_cpu(tally: PerImageResults) -> PerImageResults:
    return PerImageResults(**{name: values.cpu() for name, values in per_image_values(tally).items()}, cost=tally.cost)
