"""Sieve, the default attack: effort goes only where it may change the answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from robench.attacks import surrogates
from robench.attacks.audit import audit
from robench.attacks.checks import gradient_or_none
from robench.attacks.findings import ESCALATING, Finding
from robench.attacks.intercept import Wrapper, unchanged
from robench.attacks.job import Attack, Job
from robench.attacks.logits import pooled
from robench.attacks.rounds import WIDENING, Descent, Rounds, Search
from robench.attacks.standings import FAR, Standings

DESCENTS = (
    Descent(steps=3, band=1.3),
    Descent(steps=10, band=0.3),
    Descent(steps=20, band=0.14, restarts=1, soft_steps=8),
    Descent(steps=30, band=0.07, restarts=1, soft_steps=10, precise=True),
    Descent(steps=50, band=0.025, precise=True),
    Descent(steps=40, band=0.018, restarts=4, soft_steps=14, precise=True),
)
EXTENSION = Descent(steps=60, band=0, precise=True)
MOST_EXTENSIONS = 4

RANDOM_DESCENTS = (Descent(steps=3, band=0.8), Descent(steps=10, band=0.2), Descent(steps=25, band=0.03))

ESCALATED_DESCENTS = (
    Descent(steps=6, band=1.5, restarts=1, soft_steps=6),
    Descent(steps=20, band=0.5, restarts=1, soft_steps=14),
    Descent(steps=40, band=0.15, restarts=2, soft_steps=25),
)
SEARCHES = (
    Search(queries=80, band=FAR, sides=(0.8, 0.25), afresh=True),
    Search(queries=300, band=0.4, sides=(0.4, 0.1)),
    Search(queries=1000, band=0.1, sides=(0.3, 0.06)),
    Search(queries=4000, band=0.04, sides=(0.8, 0.07), afresh=True),
    Search(queries=3000, band=0.025, sides=(0.2, 0.04)),
)
WIDER_ALONE = 5


@dataclass(frozen=True)
class Sieve(Attack):
    name: str = "sieve"
    weak = False
    nested = True
    escalates = True

    def run(self, job: Job) -> Tensor:
        standings, findings = Standings(job), job.notes.findings
        if job.probe.is_random:
            if job.probe.has_gradients:
                _sift(standings, RANDOM_DESCENTS, share=1)
            else:
                _search(standings)
            return standings.best
        if job.probe.has_gradients:
            rounds = _sift(standings, DESCENTS, share=0.9)
            _extend(rounds)
            if standings.best_margin.isneginf().any():
                findings.add(Finding.BAD_OUTPUT)
            if Finding.ENSEMBLE in findings:
                _sift(standings, DESCENTS, pooled)
            if not findings & ESCALATING:
                audit(rounds)
        if findings & ESCALATING:
            findings.add(Finding.ESCALATED)
            _escalate(standings)
        return standings.best


def _sift(standings: Standings, descents: Sequence[Descent], view: Wrapper = unchanged, share: float = 0) -> Rounds:
    """`share` is the part of the job's progress that these rounds stand for."""
    rounds = Rounds(standings, view)
    rounds.scout()
    standings.job.advance(share / (len(descents) + 1))
    for descent in descents:
        # Random starts go on for as long as they pay.
        while _pays(rounds, descent, 0.04) and descent.restarts:
            descent = replace(descent, band=descent.band * WIDENING)
        standings.job.advance(share / (len(descents) + 1))
    return rounds


def _pays(rounds: Rounds, round_: Descent | Search, share: float) -> bool:
    """Runs the round, and says whether it broke more than `share` of the survivors."""
    before = len(rounds.standings.survivors())
    rounds.run(round_)
    return before - len(rounds.standings.survivors()) > max(1, share * before)


def _extend(rounds: Rounds) -> None:
    standings, findings = rounds.standings, rounds.standings.job.notes.findings
    for _ in range(MOST_EXTENSIONS):
        images, columns = rounds.still_gaining()
        if not len(images):
            return
        rounds.race(EXTENSION, images, columns)
        if standings.broken[images].any():
            findings.add(Finding.STILL_GAINING)
    if len(rounds.still_gaining()[0]):
        findings.update((Finding.STILL_GAINING, Finding.UNSETTLED))


def _escalate(standings: Standings) -> None:
    # What masks gradients is often a sharp threshold, which 16-bit rounding moves.
    standings.precise = True
    if standings.probe.has_gradients:
        rounds = Rounds(standings, surrogates.straight_through)
        for descent in ESCALATED_DESCENTS:
            rounds.run(descent)
        if _bridging_changes_gradients(standings):
            _sift(standings, DESCENTS, surrogates.bridged)
    _search(standings)


def _bridging_changes_gradients(standings: Standings) -> bool:
    """Whether the model does more to an image before its first layer than normalise it."""
    probe, x, labels = standings.probe, standings.origin[:2], standings.goal.labels[:2]
    model = probe.differentiable(probe.unmodified)
    own, bridged = (gradient_or_none(view, x, labels) for view in (model, surrogates.bridged(model)))
    if own is None or bridged is None or not bridged.any():
        return False
    return float((own.sign() == bridged.sign()).float().mean()) < 0.99


def _search(standings: Standings) -> None:
    """Bands are wider where the search has to do the gradients' work, not merely finish it."""
    alone = Finding.NO_GRADIENT in standings.job.notes.findings
    for search in SEARCHES:
        alone |= _pays(Rounds(standings), replace(search, band=search.band * (WIDER_ALONE if alone else 1)), 0.015)
