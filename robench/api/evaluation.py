"""One attack on all of a model's images: cut into chunks, run, escalated where needed, and joined again."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robench import progress
from robench.api.runner import Runner
from robench.api.subjects import Subject
from robench.attacks.chunk import Chunk, ChunkResult, Cost, Tally, per_image_values
from robench.attacks.findings import ESCALATING, Finding
from robench.attacks.goal import Goal
from robench.attacks.job import Attack
from robench.attacks.threats import Threat
from robench.data.saving import Writer
from robench.runtime.seeding import derive_seed

AUDITS = 24
AUDITED_IMAGES = 1000
"""The audits are spread over this many random images, so their cost does not grow with the data set."""


@dataclass(frozen=True)
class Plan:
    """What is the same for every attack on one model."""

    threats: list[Threat]
    goal: Goal
    seed: int
    device: torch.device
    every_eps_on_every_image: bool


@dataclass
class Evaluation:
    clean: Tally
    attacked: list[Tally]
    findings: set[Finding]

    @classmethod
    def empty(cls, images: int, threats: int) -> "Evaluation":
        clean, *attacked = (
            Tally(torch.full((images,), torch.inf), *torch.zeros(4, images)) for _ in range(threats + 1)
        )
        return cls(clean, attacked, set())

    def merge(self, other: "ChunkResult | Evaluation", rows: Tensor) -> None:
        """Keeps, for each of `rows`, the ruling that is worse for the model."""
        self.findings |= other.findings
        for mine, theirs in zip([self.clean, *self.attacked], [other.clean, *other.attacked], strict=True):
            worse = (theirs.correct < mine.correct[rows]) | (theirs.hit > mine.hit[rows])
            for name, values in per_image_values(theirs).items():
                getattr(mine, name)[rows[worse]] = values[worse]
            mine.cost += theirs.cost

    def costs(self) -> list[Cost]:
        """One for each ε. The checks and the clean pass are booked to the first."""
        return [self.attacked[0].cost + self.clean.cost, *(tally.cost for tally in self.attacked[1:])]


class WorstExamples:
    """Sends a writer, for each image, the example that is worst for the model over all attacks."""

    def __init__(self, writer: Writer, images: int) -> None:
        self.writer = writer
        self.correct = torch.full((images,), torch.inf)
        self._badness = torch.full((images,), -torch.inf)

    def offer(self, result: ChunkResult) -> None:
        assert result.examples is not None and result.examples_correct is not None
        badness = result.attacked[-1].hit - 2 * result.examples_correct
        worse = badness > self._badness[result.rows]
        rows = result.rows[worse]
        self.writer.write(rows, result.examples[worse])
        self._badness[rows], self.correct[rows] = badness[worse], result.examples_correct[worse]


def evaluate(subject: Subject, attack: Attack, plan: Plan, runner: Runner, saving: WorstExamples | None) -> Evaluation:
    count = len(subject.images)
    evaluation = Evaluation.empty(count, len(plan.threats))
    chunks = _cut(subject, attack, plan)
    if saving:
        chunks = [replace(chunk, keep_examples=True, eight_bits=saving.writer.eight_bit) for chunk in chunks]

    def run(wave: list[Chunk], advance: progress.Advance) -> list[Chunk]:
        """Returns the chunks that did not escalate."""
        known = frozenset(evaluation.findings & ESCALATING)
        calm = []
        for chunk, result in zip(wave, runner.run([replace(c, known=known) for c in wave], advance), strict=True):
            evaluation.merge(result, result.rows)
            if saving:
                saving.offer(result)
            if Finding.ESCALATED not in result.findings:
                calm.append(chunk)
        return calm

    # The audited chunks go first, so that the others know whether to escalate.
    with progress.task(f"{subject.name}: {attack.name}", count) as advance:
        calm = run([chunk for chunk in chunks if chunk.audits], advance)
        calm += run([chunk for chunk in chunks if not chunk.audits], advance)
    if Finding.ESCALATED in evaluation.findings and calm:
        with progress.task(f"{subject.name}: escalating", sum(len(chunk.rows) for chunk in calm)) as advance:
            run(calm, advance)
    return evaluation


def _cut(subject: Subject, attack: Attack, plan: Plan) -> list[Chunk]:
    """Random chunks, whose size depends on neither the batch size nor the number of workers, and nor do the results."""
    count, values = len(subject.images), math.prod(subject.images.shape)
    budget, most = (2**26, 10_000) if plan.device.type == "cuda" else (2**22, 1000)
    size = min(max(budget // values, 32), attack.chunk_limit or most)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(derive_seed(plan.seed, "chunks")))
    nested = attack.nested and not plan.every_eps_on_every_image
    chunks, before = [], 0
    for index, rows in enumerate(order.tensor_split(math.ceil(count / size))):
        audited = attack.escalates and before < AUDITED_IMAGES
        audits = math.ceil(AUDITS * min(len(rows) / min(count, AUDITED_IMAGES), 1)) if audited else 0
        rows = rows.sort().values
        chunks.append(
            Chunk(attack, plan.threats, rows, plan.goal.subset(rows), derive_seed(plan.seed, index), nested, audits)
        )
        before += len(rows)
    return chunks
