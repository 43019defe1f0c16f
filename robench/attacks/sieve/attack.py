"""Sieve's stages in order: effort goes only where it may change the result, and that choice is then checked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robench.attacks.base import Attack, Problem
from robench.attacks.findings import ESCALATING, MISLEADING, Finding
from robench.attacks.sieve.escalation import descend_again, search_all
from robench.attacks.sieve.random_search import SearchRound
from robench.attacks.sieve.recheck import RECHECKS, recheck, survives_unbounded_attack
from robench.attacks.sieve.rounds import WIDENING, GradientRound, Rounds
from robench.attacks.state import AttackState
from robench.attacks.threats import L0, Sparse, Threat
from robench.models.classifier import Access

GRADIENT_ROUNDS = (
    GradientRound(steps=3, cutoff=1.3),
    GradientRound(steps=10, cutoff=0.3),
    GradientRound(steps=20, cutoff=0.14, restarts=1, soft_steps=8),
    GradientRound(steps=30, cutoff=0.07, restarts=1, soft_steps=22, precise=True, softness=(0.5, 0.05)),
    GradientRound(steps=50, cutoff=0.025, precise=True),
    GradientRound(steps=40, cutoff=0.018, restarts=3, soft_steps=14, precise=True),
    GradientRound(steps=80, cutoff=0.035, restarts=1, soft_steps=60, precise=True, softness=(4, 0.03)),
    GradientRound(steps=40, cutoff=0.006, restarts=4, precise=True),
)
SPARSE_ROUNDS = (
    GradientRound(steps=3, cutoff=0.6, soft_steps=3, softness=(0.7, 0.3)),
    GradientRound(steps=10, cutoff=0.22, soft_steps=8, softness=(1, 0.1)),
    GradientRound(steps=30, cutoff=0.25, projected=True, untargeted=True),
    GradientRound(steps=20, cutoff=0.4, restarts=1, soft_steps=12, softness=(1, 0.05), projected=True, untargeted=True),
    GradientRound(steps=20, cutoff=0.1, restarts=1, soft_steps=16, softness=(3, 0.05)),
    GradientRound(steps=40, cutoff=0.055, restarts=1, soft_steps=24, precise=True, softness=(2, 0.2)),
    GradientRound(steps=60, cutoff=0.05, restarts=1, precise=True, projected=True, untargeted=True),
    GradientRound(steps=80, cutoff=0.03, restarts=1, soft_steps=48, precise=True, softness=(1, 0.05), projected=True),
    GradientRound(steps=80, cutoff=0.012, restarts=1, soft_steps=60, precise=True, softness=(3, 0.05)),
    GradientRound(steps=80, cutoff=0.008, restarts=2, precise=True, projected=True),
)
"""For L1 and L0. A few pixels move far and switch units on, which only softened activations foresee."""
SWAPS = SearchRound(queries=200, cutoff=0.05, patch_sides=(0.4, 0.05))
"""A gradient only estimates what a whole pixel does, so the near misses in L0 also try pixels one by one."""
EOT_ROUNDS = (
    GradientRound(steps=3, cutoff=0.8),
    GradientRound(steps=10, cutoff=0.2),
    GradientRound(steps=25, cutoff=0.03),
)

OUT_OF_REACH = 0.07
"""A relative gap, measured before any random start so that the same images lie beyond it on every seed."""
MAX_ATTEMPTS = 6


@dataclass(frozen=True)
class Sieve(Attack):
    name: str = "sieve"
    weak = False
    nested = True
    escalates = True
    knows_reject_class = True
    needs = Access.SCORES
    columns = ("out_of_reach",)

    def check(self, threat: Threat, targeted: bool) -> None:
        if not isinstance(threat, Sparse):
            super().check(threat, targeted)

    def run(self, problem: Problem) -> Tensor:
        state, log = AttackState(problem), problem.log
        plan: Sequence[GradientRound] = SPARSE_ROUNDS if isinstance(problem.threat, Sparse) else GRADIENT_ROUNDS
        plan = EOT_ROUNDS if problem.model.is_random else plan
        relative_gaps = torch.full_like(state.margin_tolerance, torch.inf)
        for survivors, images in _per_surrogate(state):
            gaps = _run_rounds(survivors, plan, progress_share=0.9 if survivors is state else 0)
            relative_gaps[images] = relative_gaps[images].minimum(gaps)
        if problem.model.is_random:
            if not problem.model.has_gradients:
                search_all(state)
            return state.best
        if state.best_margin.isneginf().any():
            log.findings.add(Finding.BAD_OUTPUT)
        if log.rechecks and not log.findings & MISLEADING and survives_unbounded_attack(problem):
            log.findings.add(Finding.UNBREAKABLE)
        log.rechecked = _recheck_and_escalate(state)
        log.columns["out_of_reach"] = relative_gaps > OUT_OF_REACH
        return state.best


def _per_surrogate(state: AttackState) -> Iterator[tuple[AttackState, Tensor]]:
    """For each surrogate, a state of the current survivors and their indices. What breaks in it is copied back."""
    model = state.model
    for index, surrogate in enumerate([*model.surrogates, *model.further_surrogates(state.problem.log.findings)]):
        if not index:
            yield state, state.all_images
        elif len(images := state.survivors()):
            other = AttackState(replace(state.problem.subset(images), model=model.with_surrogate(surrogate)))
            yield other, images
            state.adopt(other, images)


def _run_rounds(state: AttackState, plan: Sequence[GradientRound], progress_share: float) -> Tensor:
    """Returns each image's relative gap as it was before the first random start."""
    rounds, relative_gaps = Rounds(state), None
    rounds.warm_up()
    state.problem.advance(progress_share / (len(plan) + 1))
    for round_ in plan:
        if round_.restarts and relative_gaps is None:
            relative_gaps = state.nearest_classes()[0][:, 0].masked_fill(state.broken, 0)
        # Random starts go on for as long as they break many images.
        while rounds.run_and_broke(round_, share=0.04) and round_.restarts:
            round_ = replace(round_, cutoff=round_.cutoff * WIDENING)
        state.problem.advance(progress_share / (len(plan) + 1))
    if relative_gaps is None:
        return torch.zeros_like(state.margin_tolerance)
    rounds.extend()
    if isinstance(state.threat, L0):
        rounds.run(SWAPS)
    return relative_gaps


def _recheck_and_escalate(state: AttackState) -> Tensor:
    """Rechecks and escalates until a fresh sample survives. Returns which pruned images were rechecked."""
    log, rechecked, searched = state.problem.log, torch.zeros_like(state.broken), False
    for attempt in range(MAX_ATTEMPTS):
        in_doubt = bool(log.findings & ESCALATING)
        outcome = recheck(state, RECHECKS if in_doubt else log.rechecks, 2 * attempt)
        rechecked[outcome.pruned] = True
        if not outcome.passed:
            log.findings.add(Finding.RECHECK_FAILED)
        elif attempt or not in_doubt:
            return rechecked
        log.findings.add(Finding.ESCALATED)
        # What masks gradients is often a sharp threshold, which 16-bit rounding moves.
        state.precise = True
        for survivors, _ in _per_surrogate(state):
            descend_again(survivors, attempt)
        if not searched and (outcome.search_competes or log.findings & MISLEADING):
            search_all(state)
            searched = True
    log.findings.add(Finding.UNSETTLED)
    return rechecked
