"""`--early-stop`: attacks a growing random sample of the images, until it settles every gate."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from robench.attacks.union import Union
from robench.evaluation.config import EvalConfig
from robench.evaluation.robustness import AttackRun, records_of
from robench.evaluation.task import EvalTask, Run
from robench.execution.chunk import PerImageResults
from robench.execution.executor import Executor
from robench.results.attack import RANDOM_MODEL, AttackResult
from robench.results.gates import GateResult, Outcome
from robench.results.sequential import total_bounds
from robench.results.statistics import CHANCE
from robench.runtime.seeding import derive_seed

FIRST_SAMPLE, LEAST_GROWTH, MOST_GROWTH = 250, 1.2, 2.0
EVIDENCE = 7.5
"""Roughly the log likelihood ratio that settles a floor."""
Judge = Callable[[list[AttackResult]], Sequence[GateResult]]


def can_stop_early(config: EvalConfig) -> bool:
    return not (config.corruptions or isinstance(config.threats[0], Union))


def evaluate_until_settled(task: EvalTask, executor: Executor, gates_of: Judge, **arguments: Any) -> list[AttackResult]:
    """As `evaluate`. The records of a sample are not stored, since they compare with no others.

    `arguments` are those of `robench.attack` that asked for this, which the records need to repeat the run.
    """

    def repeatable(rows: list[AttackResult]) -> list[AttackResult]:
        return [row.model_copy(update={"repeat": row.repeat | arguments}) for row in rows]

    count, config = len(task.loaded.images), task.config
    order = torch.randperm(count, generator=torch.Generator().manual_seed(derive_seed(config.seed, "early stop")))
    with task.started(executor) as run:
        attacks = [AttackRun(run, attack, config.threats) for attack in config.attacks]
        start, end = 0, min(FIRST_SAMPLE, count)
        while True:
            for attack in attacks:
                attack.add(order[start:end].sort().values, end)
            if end == count:
                break
            rows = _of_sample(run, attacks, order[:end].sort().values)
            gates = gates_of(rows)
            # Sieve's recheck can only lower an accuracy, so a failure need not wait for it.
            may_stop = all(attack.is_checked for attack in attacks) or all(
                one.outcome is Outcome.FAILED for one in gates
            )
            if may_stop and all(gate.settled for gate in gates) and RANDOM_MODEL not in rows[-1].finding_codes:
                return repeatable(rows)
            start, end = end, _next_size(end, count, gates)
    rows = repeatable(records_of(run, [attack.results() for attack in attacks]))
    executor.store_results("attack", rows)
    return rows


def _next_size(size: int, count: int, gates: Sequence[GateResult]) -> int:
    """About where the gates would settle if their estimates held. Few stages keep sieve's batches full."""
    wanted = [
        2 * EVIDENCE * gate.reference * (1 - gate.reference) / max((gate.measured - gate.reference) ** 2, 1e-12)
        for gate in gates
        if not gate.settled
    ]
    return min(round(min(max([LEAST_GROWTH * size, *wanted]), MOST_GROWTH * size)), count)


def _of_sample(run: Run, attacks: list[AttackRun], places: Tensor) -> list[AttackResult]:
    task, population = copy.copy(run.task), len(run.runner.images)
    task.loaded = replace(task.loaded, images=task.loaded.images.subset(places))
    task.criterion = task.criterion.subset(places)

    def interval(correct: int | None) -> tuple[float, float]:
        low, high = total_bounds(correct or 0, len(places), population, CHANCE)
        return low / population, high / population

    rows = []
    for row in records_of(replace(run, task=task), [_narrowed(attack.results(), places) for attack in attacks]):
        changes = {"interval": interval(row.robust_correct), "clean_interval": interval(row.clean_correct)}
        row = row.model_copy(update=changes | {"sampled_from": population})
        rows.append(row.with_images(replace(row.images, places=places.numpy())))
    return rows


def _narrowed(results: PerImageResults, places: Tensor) -> PerImageResults:
    new_rows = {row: at for at, row in enumerate(places.tolist())}
    clean, *attacked = ({name: its[places] for name, its in one.items()} for one in (results.clean, *results.attacked))
    galleries = [{new_rows[row]: pictures for row, pictures in one.items()} for one in results.galleries]
    return replace(results, clean=clean, attacked=attacked, galleries=galleries)
