"""Sieve, the default attack: effort goes only where it may change the answer, and that choice is then checked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robench.attacks.base import Attack, Problem
from robench.attacks.findings import ESCALATING, MISLEADING, Finding
from robench.attacks.sieve.escalation import descend_again, search_all
from robench.attacks.sieve.recheck import RECHECKS, recheck, stands_unlimited_attack
from robench.attacks.sieve.rounds import WIDENING, Descent, Rounds
from robench.attacks.state import AttackState

DESCENTS = (
    Descent(steps=3, band=1.3),
    Descent(steps=10, band=0.3),
    Descent(steps=20, band=0.14, restarts=1, soft_steps=8),
    Descent(steps=30, band=0.07, restarts=1, soft_steps=22, precise=True, softness=(0.5, 0.05)),
    Descent(steps=50, band=0.025, precise=True),
    Descent(steps=40, band=0.018, restarts=3, soft_steps=14, precise=True),
    Descent(steps=80, band=0.035, restarts=1, soft_steps=60, precise=True, softness=(4, 0.03)),
    Descent(steps=40, band=0.006, restarts=4, precise=True),
)
EXTENSION = Descent(steps=60, band=0, precise=True)
MOST_EXTENSIONS = 4
RANDOM_DESCENTS = (Descent(steps=3, band=0.8), Descent(steps=10, band=0.2), Descent(steps=25, band=0.03))

OUT_OF_REACH = 0.07
"""Of an image's gap, after the rounds that use no randomness. So which images are beyond it is the same on any seed."""
MOST_ATTEMPTS = 6


@dataclass(frozen=True)
class Sieve(Attack):
    name: str = "sieve"
    weak = False
    nested = True
    escalates = True
    knows_reject_class = True
    columns = ("out_of_reach",)

    def run(self, problem: Problem) -> Tensor:
        state, log = AttackState(problem), problem.log
        descents = RANDOM_DESCENTS if problem.model.is_random else DESCENTS
        remaining = torch.full_like(state.margin_tolerance, torch.inf)
        for surrogate, images in _each_surrogate(state):
            remaining[images] = remaining[images].minimum(_sift(surrogate, descents, 0.9 if surrogate is state else 0))
        if problem.model.is_random:
            if not problem.model.has_gradients:
                search_all(state)
            return state.best
        if state.best_margin.isneginf().any():
            log.findings.add(Finding.BAD_OUTPUT)
        if log.rechecks and not log.findings & MISLEADING and stands_unlimited_attack(problem):
            log.findings.add(Finding.UNBREAKABLE)
        log.rechecked = _settle(state)
        log.columns["out_of_reach"] = remaining > OUT_OF_REACH
        return state.best


def _each_surrogate(state: AttackState) -> Iterator[tuple[AttackState, Tensor]]:
    """The survivors under each of the model's views, and which images they are. What breaks under one is kept."""
    model = state.model
    for index, surrogate in enumerate([*model.surrogates, *model.further_surrogates(state.problem.log.findings)]):
        if not index:
            yield state, state.all_images
        elif len(images := state.survivors()):
            other = AttackState(replace(state.problem.subset(images), model=model.through(surrogate)))
            yield other, images
            state.adopt(other, images)


def _sift(state: AttackState, descents: Sequence[Descent], share: float) -> Tensor:
    """Returns what remained of each image's gap before any random start. `share` is of the job's progress."""
    rounds, remaining = Rounds(state), None
    rounds.warm_up()
    state.problem.advance(share / (len(descents) + 1))
    for descent in descents:
        if descent.restarts and remaining is None:
            remaining = state.nearest_classes()[0][:, 0].masked_fill(state.broken, 0)
        # Random starts go on for as long as they pay.
        while rounds.pays(descent, 0.04) and descent.restarts:
            descent = replace(descent, band=descent.band * WIDENING)
        state.problem.advance(share / (len(descents) + 1))
    if remaining is None:
        return torch.zeros_like(state.margin_tolerance)
    _extend(rounds)
    return remaining


def _extend(rounds: Rounds) -> None:
    state = rounds.state
    for _ in range(MOST_EXTENSIONS):
        images, columns = rounds.still_gaining()
        if not len(images):
            return
        rounds.batch(EXTENSION, images, columns)
        if state.broken[images].any():
            state.problem.log.findings.add(Finding.STILL_GAINING)


def _settle(state: AttackState) -> Tensor:
    """Rechecks and escalates until a fresh sample holds. Returns which dismissed images were rechecked."""
    log, rechecked, searched = state.problem.log, torch.zeros_like(state.broken), False
    for attempt in range(MOST_ATTEMPTS):
        in_doubt = bool(log.findings & ESCALATING)
        outcome = recheck(state, RECHECKS if in_doubt else log.rechecks, 2 * attempt)
        rechecked[outcome.dismissed] = True
        if not outcome.held:
            log.findings.add(Finding.RECHECK_FAILED)
        elif attempt or not in_doubt:
            return rechecked
        log.findings.add(Finding.ESCALATED)
        # What masks gradients is often a sharp threshold, which 16-bit rounding moves.
        state.precise = True
        for surrogate, _ in _each_surrogate(state):
            descend_again(surrogate, attempt)
        if not searched and (outcome.search_competes or log.findings & MISLEADING):
            search_all(state)
            searched = True
    log.findings.add(Finding.UNSETTLED)
    return rechecked
