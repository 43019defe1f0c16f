"""The attack behind `--minimal`: its own rounds, then sieve's recheck of their result, and sieve itself if that fails."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robench.attacks.base import Attack, AttackLog, Problem
from robench.attacks.findings import ESCALATING, Finding
from robench.attacks.minimal.rounds import run_rounds
from robench.attacks.minimal.search import distances_of
from robench.attacks.sieve.attack import Sieve
from robench.attacks.sieve.recheck import recheck
from robench.attacks.sieve.rounds import Rounds
from robench.attacks.state import AttackState
from robench.attacks.threats import L0, Threat
from robench.errors import InputError
from robench.runtime.numerics import true_float32

NEARER = 0.9
"""A check looks for examples within this share of a quantile of the distances."""
ESCALATION_QUANTILES = (1, 0.75, 0.5, 0.25)
MISLED_FACTOR, MISLED_SHARE = 1.5, 0.05
"""The run is suspect if the checks bring more than this share of the images nearer by more than this factor."""


@dataclass(frozen=True)
class Minimal(Attack):
    name: str = "minimal"
    weak = False
    minimises = True
    escalates = True
    knows_reject_class = True

    def check(self, threat: Threat, targeted: bool) -> None:
        Sieve().check(threat, targeted)

    def run(self, problem: Problem) -> Tensor:
        if problem.model.is_random:
            raise InputError("the model's output is random, so no perturbation is the smallest that fools it: use --eps without --minimal")
        findings = problem.log.findings
        nearest = problem.x_clean.clone()
        _improve(problem, nearest, torch.arange(len(nearest), device=nearest.device), progress_share=0.9)
        before = distances_of(problem, nearest)
        if before.isinf().any() or (not findings & ESCALATING and _recheck_fails(problem, nearest)):
            findings.add(Finding.RECHECK_FAILED)
        if findings & ESCALATING:
            findings.add(Finding.ESCALATED)
            for quantile in ESCALATION_QUANTILES:
                _escalate(problem, nearest, quantile)
        after = distances_of(problem, nearest)
        if (before > MISLED_FACTOR * after + isinstance(problem.threat, L0)).sum() > MISLED_SHARE * len(after):
            findings.add(Finding.MISLED)
        if after.isinf().any():
            findings.add(Finding.UNBREAKABLE)
        return nearest


def _improve(problem: Problem, nearest: Tensor, images: Tensor, progress_share: float = 0) -> None:
    """Runs the rounds on `images` once for each surrogate, and updates `nearest`."""
    if not len(images):
        return
    model = problem.model
    models = [model.with_surrogate(one) for one in (*model.surrogates, *model.further_surrogates(problem.log.findings))]
    part = replace(problem.subset(images), advance=lambda share: problem.advance(progress_share * share / len(models)))
    # TF32 rounds a pixel by about as much as the nearest example of an undefended model moves it.
    with true_float32(model.device):
        for one in models:
            nearest[images] = run_rounds(replace(part, model=one), nearest[images])


def _just_within(problem: Problem, nearest: Tensor, quantile: float) -> tuple[Problem, Tensor]:
    """The images whose distance is at least that quantile, as a problem with an ε just below it, and their indices."""
    distances = distances_of(problem, nearest).clamp_max(problem.threat.eps)
    distance = float(distances.sort().values[int(quantile * (len(distances) - 1))])
    eps = math.floor(NEARER * distance) if isinstance(problem.threat, L0) else NEARER * distance
    images = ((distances >= distance) & (eps > 0)).nonzero()[:, 0]
    log = AttackLog(problem.log.findings)
    return replace(problem.subset(images), threat=replace(problem.threat, eps=eps), log=log, advance=lambda _: None), images


def _recheck_fails(problem: Problem, nearest: Tensor) -> bool:
    part, images = _just_within(problem, nearest, 0.5)
    sample = torch.randperm(len(images), device=images.device)[: problem.log.rechecks]
    if not len(sample):
        return False
    state, images = AttackState(part.subset(sample)), images[sample]
    problem.log.rechecked = torch.zeros(len(nearest), dtype=torch.bool, device=images.device).index_fill_(0, images, True)
    Rounds(state).warm_up()
    recheck(state, len(images), rank=0)
    nearest[images[state.broken]] = state.best[state.broken]
    _improve(problem, nearest, images[state.broken])
    return bool(state.broken.any())


def _escalate(problem: Problem, nearest: Tensor, quantile: float) -> None:
    part, images = _just_within(problem, nearest, quantile)
    if len(images):
        x = Sieve().run(part)
        broken = part.criterion.is_reached(problem.model.exact(x).argmax(1))
        nearest[images[broken]] = x[broken]
        _improve(problem, nearest, images[broken])
