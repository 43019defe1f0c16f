"""Sieve, the default attack: effort goes only where it may change the answer, and that choice is then checked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robench.attacks.escalation import descend_again, search_all
from robench.attacks.findings import ESCALATING, MISLEADING, Finding
from robench.attacks.job import Attack, Job
from robench.attacks.recheck import RECHECKS, recheck, stands_unlimited_attack
from robench.attacks.rounds import WIDENING, Descent, Rounds
from robench.attacks.standings import Standings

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

    def run(self, job: Job) -> Tensor:
        standings, notes = Standings(job), job.notes
        descents = RANDOM_DESCENTS if job.probe.is_random else DESCENTS
        remaining = torch.full_like(standings.cushion, torch.inf)
        for view, images in _each_view(standings):
            remaining[images] = remaining[images].minimum(_sift(view, descents, 0.9 if view is standings else 0))
        if job.probe.is_random:
            if not job.probe.has_gradients:
                search_all(standings)
            return standings.best
        if standings.best_margin.isneginf().any():
            notes.findings.add(Finding.BAD_OUTPUT)
        if notes.rechecks and not notes.findings & MISLEADING and stands_unlimited_attack(job):
            notes.findings.add(Finding.UNBREAKABLE)
        notes.rechecked = _settle(standings)
        notes.out_of_reach = remaining > OUT_OF_REACH
        return standings.best


def _each_view(standings: Standings) -> Iterator[tuple[Standings, Tensor]]:
    """The survivors under each of the model's views, and which images they are. What breaks under one is kept."""
    probe = standings.probe
    for index, view in enumerate([*probe.views, *probe.further_views(standings.job.notes.findings)]):
        if not index:
            yield standings, standings.everyone
        elif len(images := standings.survivors()):
            other = Standings(replace(standings.job.subset(images), probe=probe.through(view)))
            yield other, images
            standings.adopt(other, images)


def _sift(standings: Standings, descents: Sequence[Descent], share: float) -> Tensor:
    """Returns what remained of each image's gap before any random start. `share` is of the job's progress."""
    rounds, remaining = Rounds(standings), None
    rounds.scout()
    standings.job.advance(share / (len(descents) + 1))
    for descent in descents:
        if descent.restarts and remaining is None:
            remaining = standings.rivals()[0][:, 0].masked_fill(standings.broken, 0)
        # Random starts go on for as long as they pay.
        while rounds.pays(descent, 0.04) and descent.restarts:
            descent = replace(descent, band=descent.band * WIDENING)
        standings.job.advance(share / (len(descents) + 1))
    if remaining is None:
        return torch.zeros_like(standings.cushion)
    _extend(rounds)
    return remaining


def _extend(rounds: Rounds) -> None:
    standings = rounds.standings
    for _ in range(MOST_EXTENSIONS):
        images, columns = rounds.still_gaining()
        if not len(images):
            return
        rounds.race(EXTENSION, images, columns)
        if standings.broken[images].any():
            standings.job.notes.findings.add(Finding.STILL_GAINING)


def _settle(standings: Standings) -> Tensor:
    """Rechecks and escalates until a fresh sample holds. Returns which dismissed images were rechecked."""
    notes, rechecked, searched = standings.job.notes, torch.zeros_like(standings.broken), False
    for attempt in range(MOST_ATTEMPTS):
        in_doubt = bool(notes.findings & ESCALATING)
        outcome = recheck(standings, RECHECKS if in_doubt else notes.rechecks, 2 * attempt)
        rechecked[outcome.dismissed] = True
        if not outcome.held:
            notes.findings.add(Finding.RECHECK_FAILED)
        elif attempt or not in_doubt:
            return rechecked
        notes.findings.add(Finding.ESCALATED)
        # What masks gradients is often a sharp threshold, which 16-bit rounding moves.
        standings.precise = True
        for view, _ in _each_view(standings):
            descend_again(view, attempt)
        if not searched and (outcome.search_competes or notes.findings & MISLEADING):
            search_all(standings)
            searched = True
    notes.findings.add(Finding.UNSETTLED)
    return rechecked
