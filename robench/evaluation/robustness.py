"""Robust accuracy: each attack on all of a model's images, in chunks, escalated where needed, and joined again."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from robench import progress
from robench.attacks.base import IDLE_SHARE, Attack
from robench.attacks.findings import ESCALATING, OF_THE_ATTACK, Finding
from robench.attacks.sieve.recheck import RECHECKS
from robench.attacks.threats import Threat
from robench.attacks.union import Union
from robench.errors import ExamplesNotSaved, InputError
from robench.evaluation import gallery, judge
from robench.evaluation.attack_chunk import AttackChunk
from robench.evaluation.records import attack_records
from robench.evaluation.saving import WorstExamples, saving_examples
from robench.evaluation.task import EvalTask, Run
from robench.execution.chunk import Columns, Cost, PerImageResults
from robench.execution.executor import Executor
from robench.files import PathLike
from robench.results.attack import AttackResult

RECHECKED_AMONG = 1000
"""The recheck's sample is spread over this many random images, so its cost does not grow with the data set."""
REOPENING_SHARE, MISLED_SHARE, MISLED_IMAGES = 0.01, 0.015, 2
"""Of `_misjudged`. The first escalates every unbroken image, and more than both the others make the run suspect."""
UNCONFIRMED_SHARE = 0.002
"""Rounding may undo the odd example that was found from labels alone."""


def evaluate(
    task: EvalTask, executor: Executor, save_to: PathLike | None = None, beyond_eps: bool = False
) -> list[AttackResult]:
    """A record for each attack and ε, and with several attacks one for the worst case over them. They are stored.

    With `beyond_eps`, each image's smallest perturbation is saved however large it is.
    """
    if isinstance(union := task.config.threats[0], Union):
        return _evaluate_union(task, union, executor)
    examples = saving_examples(save_to, task.loaded.images, beyond_eps) if save_to else nullcontext()
    with examples as saving:
        if saving and saving.writer.eight_bit and any(attack.minimises for attack in task.config.attacks):
            raise InputError("rounding to 8 bits would undo minimal examples: use --save-adversarial FILE.npz")
        rows = records_of(*_attacked(task, executor, saving))
    executor.store_results("attack", rows)
    if saving and saving.failure:
        raise ExamplesNotSaved(save_to, saving.failure, rows) from saving.failure
    return rows


def _evaluate_union(task: EvalTask, union: Union, executor: Executor) -> list[AttackResult]:
    """The records of each norm, and then those of the worst case over them."""
    runs = [_attacked(EvalTask(task.loaded, replace(task.config, threats=[one])), executor) for one in union.parts]
    rows = [row for run in runs for row in records_of(*run)]
    each = [_merged(results) for results in zip(*(its for _, its in runs), strict=True)]
    for results in each:
        (columns,) = results.attacked
        # These mean something only within one norm.
        columns["distance"].fill_(torch.nan)
        columns.pop("radius", None)
        columns.pop("part", None)
    rows += records_of(replace(runs[-1][0], task=task), each)
    executor.store_results("attack", rows)
    return rows


def _attacked(
    task: EvalTask, executor: Executor, saving: WorstExamples | None = None
) -> tuple[Run, list[PerImageResults]]:
    """The results of each attack."""
    with task.started(executor, saves=bool(saving)) as run:
        return run, [attack_images(run, attack, task.config.threats, saving=saving) for attack in task.config.attacks]


def records_of(run: Run, each: list[PerImageResults]) -> list[AttackResult]:
    attacks = run.task.config.attacks
    rows = [row for attack, its in zip(attacks, each, strict=True) for row in attack_records(run, attack, its)]
    return rows + attack_records(run, None, _worst_case(attacks, each)) if len(attacks) > 1 else rows


def attack_images(
    run: Run,
    attack: Attack,
    threats: Sequence[Threat],
    rows: Tensor | None = None,
    saving: WorstExamples | None = None,
    keep_examples: bool = False,
) -> PerImageResults:
    """With `rows`, the results of the other images mean nothing. Examples go to `saving`, or are kept as a column."""
    attacking = AttackRun(run, attack, threats, saving, keep_examples)
    attacking.add(rows, len(run.runner.images))
    return attacking.results()


class AttackRun:
    """One attack, on images that may come a few at a time."""

    def __init__(
        self,
        run: Run,
        attack: Attack,
        threats: Sequence[Threat],
        saving: WorstExamples | None = None,
        keep_examples: bool = False,
    ) -> None:
        self.run, self.attack, self.threats = run, attack, threats
        self._saving, self._keep_examples = saving, keep_examples or bool(saving)
        self._total, self._count = _no_results(len(run.runner.images), len(threats)), 0
        self._not_escalated: list[AttackChunk] = []
        self._rechecks = RECHECKS if attack.escalates else 0
        """How many survivors the recheck still lacks."""

    @property
    def is_checked(self) -> bool:
        """Whether the recheck has had as large a sample as in a run on all images."""
        return self._rechecks <= 0 or self._count >= RECHECKED_AMONG

    def add(self, rows: Tensor | None, count: int) -> None:
        """With `rows`, by default all, the results are of `count` images."""
        name, total, chunks = self.run.task.loaded.name, self._total, self._chunks(rows, count - self._count)
        self._count = count
        # The rechecked chunks go first, so that the others know whether to escalate. Several workers would be idle
        # meanwhile, so they take all chunks at once, and leave more to the last wave.
        first = [chunk for chunk in chunks if chunk.rechecks] if self.run.runner.workers == 1 else chunks
        with progress.task(f"{name}: {self.attack.name}", sum(len(chunk.rows) for chunk in chunks)) as advance:
            self._not_escalated += self._wave(first, advance) + self._wave(chunks[len(first) :], advance)
        reasons = {Finding.ESCALATED, Finding.RECHECK_FAILED, Finding.CONVERSION_DIFFERS}
        if total.findings & reasons and (left := self._not_escalated):
            with progress.task(f"{name}: escalating", sum(len(chunk.rows) for chunk in left)) as advance:
                self._wave(left, advance)
            self._not_escalated = []
        total.costs[0] += self.run.runner.take_setup_cost()
        self._rechecks -= sum(min(one.rechecks, int(total.attacked[-1]["correct"][one.rows].sum())) for one in chunks)

    def results(self) -> PerImageResults:
        results = replace(self._total, findings=set(self._total.findings))
        _conclude(results, self.attack, self.threats[-1], self._count)
        return results

    def _wave(self, chunks: list[AttackChunk], advance: progress.Advance) -> list[AttackChunk]:
        """Returns the chunks that did not escalate."""
        total, not_escalated = self._total, []
        chunks = [replace(chunk, known=frozenset(total.findings & ESCALATING)) for chunk in chunks]
        for chunk, results in self.run.cache.run(self.run.runner, chunks, advance):
            if self._saving:
                self._saving.take_from(chunk.rows, results.attacked[-1])
            _merge(total, chunk.rows, results)
            if Finding.ESCALATED not in results.findings:
                not_escalated.append(chunk)
        if _misjudged(total) >= REOPENING_SHARE * self._count:
            total.findings.add(Finding.RECHECK_FAILED)
        return not_escalated

    def _chunks(self, rows: Tensor | None, count: int) -> list[AttackChunk]:
        """The rechecked ones come first."""
        attack, config = self.attack, self.run.task.config
        # Calibration and the success of a targeted attack need every image's own example at every ε.
        nested = bool(config.budget) or (attack.nested and not config.calibration and config.target is None)
        queries = self.run.task.queries
        chunks, before = [], self._count
        for part, criterion, seed in self.run.split(attack, rows):
            share = min(len(part) / min(count, RECHECKED_AMONG), 1) if before < RECHECKED_AMONG else 0
            rechecks = math.ceil(max(self._rechecks, 0) * share)
            chunks.append(AttackChunk(part, criterion, seed, attack, self.threats, nested, rechecks, queries=queries))
            before += len(part)
        eight_bits = bool(self._saving and self._saving.writer.eight_bit)
        beyond_eps = bool(self._saving and self._saving.beyond_eps)
        size = gallery.share_of_each(len(chunks))
        return [
            replace(
                one, gallery_size=size, keep_examples=self._keep_examples, eight_bits=eight_bits, beyond_eps=beyond_eps
            )
            for one in chunks
        ]


def _no_results(images: int, threats: int) -> PerImageResults:
    """Any result is worse for the model than these."""
    clean, *attacked = (
        {"correct": torch.full((images,), torch.inf), "success": torch.zeros(images)} for _ in range(threats + 1)
    )
    return PerImageResults(clean, attacked, [Cost()] * threats, galleries=[{} for _ in attacked])


def _merge(total: PerImageResults, rows: Tensor, part: PerImageResults) -> None:
    """Keeps, for each of `rows`, the result that is worse for the model."""
    total.findings |= part.findings
    total.costs = [one + other for one, other in zip(total.costs, part.costs, strict=True)]
    _merge_columns(total.clean, rows, part.clean)
    for at, (kept, new) in enumerate(zip(total.attacked, part.attacked, strict=True)):
        taken = _merge_columns(kept, rows, new)
        total.galleries[at] = gallery.updated(total.galleries[at], rows[taken], part.galleries[at])


def _merge_columns(kept: Columns, rows: Tensor, new: Columns) -> Tensor:
    for name in new.keys() - kept.keys():
        kept[name] = new[name].new_zeros(len(kept["correct"]), *new[name].shape[1:])
    if "rechecked" in new:  # true of the image, whichever example is kept
        kept["rechecked"][rows] = new["rechecked"] = torch.maximum(kept["rechecked"][rows], new["rechecked"])
    return judge.keep_worse(kept, rows, new)


def _misjudged(results: PerImageResults) -> int:
    """How many images broke that sieve's first rounds had left out of reach, at the ε where most did."""
    if "out_of_reach" not in results.attacked[0]:
        return 0
    return max(int(one["out_of_reach"][one["success"] > results.clean["success"]].sum()) for one in results.attacked)


def _unconfirmed(columns: Columns) -> int:
    """How many examples fooled the model when a query attack asked, and not when the judge did."""
    return int(((columns["queries"] > 0) & (columns["success"] < 1)).sum())


def _conclude(results: PerImageResults, attack: Attack, widest_threat: Threat, count: int) -> None:
    """Adds the findings that only the whole run can show."""
    findings, widest = results.findings, results.attacked[-1]
    if Finding.USER_GRADIENT in findings and not attack.escalates:
        findings.add(Finding.TRANSFER_ONLY)
        findings.discard(Finding.BPDA)
    if _misjudged(results) > max(MISLED_IMAGES, MISLED_SHARE * count):
        findings.add(Finding.MISLED)
    if any(_unconfirmed(one) > UNCONFIRMED_SHARE * count for one in results.attacked if "queries" in one):
        findings.add(Finding.UNCONFIRMED)
    failed = (widest["correct"] > 0) & (widest["success"] == 0) & widest["correct"].isfinite()
    if attack.returns_failures and failed.any() and widest["distance"].max() < IDLE_SHARE * widest_threat.eps:
        findings.add(Finding.IDLE)


def _merged(each: Sequence[PerImageResults]) -> PerImageResults:
    count = len(each[0].clean["correct"])
    worst = _no_results(count, len(each[0].attacked))
    for results in each:
        _merge(worst, torch.arange(count), results)
    return worst


def _worst_case(attacks: list[Attack], each: list[PerImageResults]) -> PerImageResults:
    worst = _merged(each)
    # One strong attack that worked clears the doubts that were about another attack.
    if any(not attack.weak and not its.findings & OF_THE_ATTACK for attack, its in zip(attacks, each, strict=True)):
        worst.findings -= OF_THE_ATTACK
    return worst
