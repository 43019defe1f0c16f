"""One attack on all of a model's images: cut into chunks, run, escalated where needed, and joined again."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robench import progress
from robench.attacks.base import IDLE_SHARE, Attack
from robench.attacks.criterion import Criterion
from robench.attacks.findings import ESCALATING, Finding
from robench.attacks.sieve.recheck import RECHECKS
from robench.attacks.threats import Threat
from robench.data.images import ImageSet
from robench.evaluation.chunk import Chunk, ChunkResult, Cost, PerImageResults
from robench.evaluation.saving import WorstExamples
from robench.execution.resume import ResumeCache
from robench.execution.runner import Runner
from robench.runtime.seeding import derive_seed

RECHECKED_AMONG = 1000
"""The recheck's sample is spread over this many random images, so its cost does not grow with the data set."""
REOPENING_SHARE, MISLED_SHARE, MISLED_IMAGES = 0.01, 0.015, 2
"""Of `Evaluation.misjudged`. The first reopens every survivor, and more than both the others make the run suspect."""


@dataclass(frozen=True)
class Plan:
    """What is the same for every attack on one model."""

    threats: list[Threat]
    criterion: Criterion
    seed: int
    device: torch.device
    every_eps_on_every_image: bool


@dataclass
class Evaluation:
    clean: PerImageResults
    attacked: list[PerImageResults]
    findings: set[Finding]

    @classmethod
    def empty(cls, images: int, threats: int) -> "Evaluation":
        clean, *attacked = (PerImageResults.of(torch.full((images,), torch.inf)) for _ in range(threats + 1))
        return cls(clean, attacked, set())

    def merge(self, other: "ChunkResult | Evaluation", rows: Tensor) -> None:
        """Keeps, for each of `rows`, the ruling that is worse for the model."""
        self.findings |= other.findings
        for mine, theirs in zip([self.clean, *self.attacked], [other.clean, *other.attacked], strict=True):
            mine.keep_worse(rows, theirs)
            mine.cost += theirs.cost

    def misjudged(self) -> int:
        """How many images broke that sieve's first rounds had left out of reach, at the ε where most did."""
        return max(int(tally.out_of_reach[tally.hit > self.clean.hit].sum()) for tally in self.attacked)

    def costs(self) -> list[Cost]:
        """One for each ε. The checks and the clean pass are booked to the first."""
        return [self.attacked[0].cost + self.clean.cost, *(tally.cost for tally in self.attacked[1:])]


def evaluate(
    name: str, attack: Attack, plan: Plan, runner: Runner, journal: ResumeCache, saving: WorstExamples | None
) -> Evaluation:
    count = len(runner.images)
    evaluation = Evaluation.empty(count, len(plan.threats))
    chunks = _cut(attack, plan, runner)
    if saving:
        chunks = [replace(chunk, keep_examples=True, eight_bits=saving.writer.eight_bit) for chunk in chunks]

    def run(wave: list[Chunk], advance: progress.Advance) -> list[Chunk]:
        """Returns the chunks that did not escalate."""
        known = frozenset(evaluation.findings & ESCALATING)
        calm = []
        for chunk, result in journal.run(runner, [replace(chunk, known=known) for chunk in wave], advance):
            evaluation.merge(result, result.rows)
            if saving:
                saving.offer(result)
            if Finding.ESCALATED not in result.findings:
                calm.append(chunk)
        if evaluation.misjudged() >= REOPENING_SHARE * count:
            evaluation.findings.add(Finding.RECHECK_FAILED)
        return calm

    # The rechecked chunks go first, so that the others know whether to escalate. Several workers would stand idle
    # meanwhile, so they take all chunks at once, and leave more to the last wave.
    first = [chunk for chunk in chunks if chunk.rechecks] if runner.workers == 1 else chunks
    with progress.task(f"{name}: {attack.name}", count) as advance:
        calm = run(first, advance) + run(chunks[len(first) :], advance)
    if evaluation.findings & {Finding.ESCALATED, Finding.RECHECK_FAILED} and calm:
        with progress.task(f"{name}: escalating", sum(len(chunk.rows) for chunk in calm)) as advance:
            run(calm, advance)
    evaluation.clean.cost += runner.setup
    runner.setup = Cost()
    evaluation.findings |= _conclusions(attack, plan, evaluation)
    if Finding.TRANSFER_ONLY in evaluation.findings:
        evaluation.findings.discard(Finding.BPDA)
    return evaluation


def _conclusions(attack: Attack, plan: Plan, evaluation: Evaluation) -> set[Finding]:
    """What only the whole run can show."""
    found = set()
    if Finding.USER_GRADIENT in evaluation.findings and not attack.escalates:
        found.add(Finding.TRANSFER_ONLY)
    if evaluation.misjudged() > max(MISLED_IMAGES, MISLED_SHARE * len(evaluation.clean.hit)):
        found.add(Finding.MISLED)
    widest, eps = evaluation.attacked[-1], plan.threats[-1].eps
    failed = (widest.correct > 0) & (widest.hit == 0)
    if attack.returns_failures and failed.any() and widest.distance.max() < IDLE_SHARE * eps:
        found.add(Finding.IDLE)
    return found


def smallest_shard(images: ImageSet) -> int:
    return _chunk_size(images, "cpu")


def _chunk_size(images: ImageSet, kind: str) -> int:
    budget, most = (2**26, 10_000) if kind == "cuda" else (2**22, 1000)
    return min(max(budget // math.prod(images.shape), 32), most)


def _cut(attack: Attack, plan: Plan, runner: Runner) -> list[Chunk]:
    """Random chunks, the rechecked ones first. Their size never depends on the batch size, and nor do the results.

    It depends on the number of workers only where a GPU's large chunks would be too few to go round.
    """
    count = len(runner.images)
    share = max(math.ceil(count / runner.workers), smallest_shard(runner.images))
    size = min(_chunk_size(runner.images, runner.kind), share, attack.chunk_limit or count)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(derive_seed(plan.seed, "chunks")))
    nested = attack.nested and not plan.every_eps_on_every_image
    chunks, before = [], 0
    for index, rows in enumerate(order.tensor_split(math.ceil(count / size))):
        sampled = attack.escalates and before < RECHECKED_AMONG
        rechecks = math.ceil(RECHECKS * min(len(rows) / min(count, RECHECKED_AMONG), 1)) if sampled else 0
        rows = rows.sort().values
        chunks.append(
            Chunk(
                attack, plan.threats, rows, plan.criterion.subset(rows), derive_seed(plan.seed, index), nested, rechecks
            )
        )
        before += len(rows)
    return chunks
