"""The attack behind `--minimal`: its rounds, sieve's recheck of their result, and sieve itself if that fails."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robench.attacks.base import Attack, AttackLog, Problem
from robench.attacks.findings import ESCALATING, Finding
from robench.attacks.minimal.rounds import run_rounds
from robench.attacks.minimal.search import Search, distances_of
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
    minimises = True
    escalates = True
    knows_reject_class = True

    def check(self, threat: Threat, targeted: bool) -> None:
        Sieve().check(threat, targeted)

    def run(self, problem: Problem) -> Tensor:
        if problem.model.is_random:
            raise InputError("the model's output is random, so it has no smallest perturbation: leave out --minimal")
        if not problem.model.has_gradients:
            raise InputError("--minimal needs a gradient, and the model gives none: give --surrogate, or use sieve")
        findings, nearest = problem.log.findings, problem.x_clean.clone()
        _improve(problem, nearest, torch.arange(len(nearest), device=nearest.device), progress_share=0.9)
        before = distances_of(problem, nearest)
        if not findings & ESCALATING and _recheck_fails(problem, nearest):
            findings.add(Finding.RECHECK_FAILED)
        if findings & ESCALATING or before.isinf().any():
            findings.add(Finding.ESCALATED)
            for quantile in ESCALATION_QUANTILES:
                _escalate(problem, nearest, quantile)
        after = distances_of(problem, nearest)
        one_pixel = int(isinstance(problem.threat, L0))
        if (before > MISLED_FACTOR * after + one_pixel).sum() > MISLED_SHARE * len(after):
            findings.add(Finding.MISLED)
        if after.isinf().any():
            findings.add(Finding.UNBREAKABLE)
        return nearest


def _improve(problem: Problem, nearest: Tensor, images: Tensor, progress_share: float = 0) -> None:
    """Runs the rounds on `images` once for each surrogate, and updates `nearest`."""
    model = problem.model
    surrogates = [*model.surrogates, *model.further_surrogates(problem.log.findings)]
    weight = progress_share / len(surrogates)
    part = replace(problem.subset(images), advance=lambda share: problem.advance(weight * share))
    # TF32 rounds a pixel by about as much as the nearest example of an undefended model moves it.
    with true_float32(model.device):
        for surrogate in surrogates:
            nearest[images] = run_rounds(replace(part, model=model.with_surrogate(surrogate)), nearest[images])


def _adopt(problem: Problem, nearest: Tensor, images: Tensor, x: Tensor) -> None:
    """Takes those of `x` that are nearer examples of `images`, and runs the rounds from there."""
    search = Search(problem.subset(images), nearest[images])
    before = search.distances.clone()
    search.confirm(x)
    nearest[images] = search.nearest
    if len(improved := images[search.distances < before]):
        _improve(problem, nearest, improved)


def _just_below(problem: Problem, nearest: Tensor, quantile: float) -> tuple[Problem, Tensor]:
    """The problem at an ε just below that quantile of the distances, and the images that are at least that far."""
    distances = distances_of(problem, nearest).clamp_max(problem.threat.eps)
    distance = float(distances.sort().values[int(quantile * (len(distances) - 1))])
    eps = math.floor(NEARER * distance) if isinstance(problem.threat, L0) else NEARER * distance
    images = (distances >= (distance if eps else math.inf)).nonzero()[:, 0]
    return replace(problem, threat=replace(problem.threat, eps=eps), advance=lambda share: None), images


def _recheck_fails(problem: Problem, nearest: Tensor) -> bool:
    """Misleading scores push an image's distance up, so the sample comes from the far half."""
    bounded, images = _just_below(problem, nearest, 0.5)
    images = images[torch.randperm(len(images), device=images.device)[: problem.log.rechecks]]
    if not len(images):
        return False
    problem.log.rechecked = images.bincount(minlength=len(nearest)) > 0
    state = AttackState(bounded.subset(images))
    Rounds(state).warm_up()
    recheck(state, len(images), rank=0)
    if not state.broken.any():
        return False
    _adopt(problem, nearest, images[state.broken], state.best[state.broken])
    return True


def _escalate(problem: Problem, nearest: Tensor, quantile: float) -> None:
    bounded, images = _just_below(problem, nearest, quantile)
    if not len(images):
        return
    # Sieve's own recheck decides whether it needs more than its rounds.
    rechecks = max(problem.log.rechecks, math.ceil(len(images) / 8))
    log = AttackLog(problem.log.findings - {Finding.RECHECK_FAILED}, rechecks)
    x = Sieve().run(replace(bounded, log=log).subset(images))
    problem.log.findings |= log.findings
    _adopt(problem, nearest, images, x)
