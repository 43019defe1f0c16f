"""The recheck: a random sample of the survivors, under attacks that share no assumption with sieve's pruning."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robench.attacks.base import Problem
from robench.attacks.criterion import Criterion
from robench.attacks.descent import cosine_sizes
from robench.attacks.sieve.boundary import attack_from_boundary
from robench.attacks.sieve.rounds import MOMENTUM, Rounds, Search
from robench.attacks.state import AttackState, CandidateBatch, StepSchedule
from robench.attacks.threats import Linf

RECHECKS = 128
SEARCHED_SHARE = 3 / 16
NEAR_MISS = 0.025
"""An image with no more than this of its gap left has had sieve's long rounds, so was not dismissed."""
FROM_BOUNDARY = ((1, 20), (1 / 8, 40))
SOFTNESS = 0.7
SEARCHES = (
    (Search(100, 1, (0.7, 0.18), afresh=True), 0.6, 1 / 2),
    (Search(400, 1, (0.4, 0.08)), 1.02, 1 / 4),
)
"""To go on, each must reach that multiple of the gradients' gain on that share of its sample."""
UNLIMITED_IMAGES = 6


@dataclass(frozen=True)
class Recheck:
    dismissed: Tensor
    """Those of the sample that sieve had given up on."""
    held: bool
    search_competes: bool
    """Random search broke an image, or got further than gradients did on many."""


def recheck(state: AttackState, count: int, rank: int) -> Recheck:
    """What it finds is kept. Each `rank` starts from other points."""
    survivors = state.survivors()
    sample = survivors[torch.randperm(len(survivors), device=survivors.device)[:count]]
    dismissed = sample[state.nearest_classes()[0][sample, 0] > NEAR_MISS]
    # First, while the gains that it is compared with are those of the rounds.
    competes = _search_competes(state, _for_search(state, sample, math.ceil(SEARCHED_SHARE * count)))
    if state.model.has_gradients:
        attack_from_boundary(state, sample[~state.broken[sample]], rank, FROM_BOUNDARY, SOFTNESS)
    return Recheck(dismissed, not state.broken[dismissed].any(), competes)


def _for_search(state: AttackState, sample: Tensor, count: int) -> Tensor:
    """A quarter are those that gradients moved least, and the rest are random."""
    least_moved = state.gains()[sample].argsort(stable=True)[: count // 4]
    order = torch.arange(len(sample), device=sample.device).index_fill_(0, least_moved, -1).argsort(stable=True)
    return sample[order[:count]]


def _search_competes(state: AttackState, images: Tensor) -> bool:
    if not len(images):
        return False
    searched = AttackState(state.problem.subset(images))
    ahead = searched.all_images
    for search, multiple, share in SEARCHES:
        Rounds(searched).batch(search, ahead, ahead)
        state.adopt(searched, images)
        if searched.broken.any():
            return True
        clean = searched.clean_gaps[ahead].amin(1)
        by_search, by_gradients = (
            clean - searched.criterion.margin(state.model.logits(points), ahead)
            for points in (searched.best[ahead], state.best[images[ahead]])
        )
        ahead = ahead[by_search > multiple * by_gradients + searched.margin_tolerance[ahead]]
        if len(ahead) <= share * len(images):
            return False
    return True


def stands_unlimited_attack(problem: Problem) -> bool:
    """Scores can mislead every attack alike. But nothing stands an attack that may make any image at all.

    Neither the images nor the steps depend on the seed.
    """
    x = problem.model.sample[:UNLIMITED_IMAGES]
    scores = problem.model.exact(x)
    state = AttackState(
        replace(problem, threat=Linf(1), x_clean=x, criterion=Criterion(scores.argmax(1)), clean_scores=scores)
    )
    for start, softness in ((x, ()), (torch.full_like(x, 0.5), (0.5,) * 20)):
        batch = CandidateBatch(state, state.survivors())
        batch.descend(
            start[batch.images], StepSchedule(cosine_sizes(40, 0.1), MOMENTUM, precise=True, softness=softness)
        )
    return 2 * len(state.survivors()) > len(x)
