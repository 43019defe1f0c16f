"""The recheck: a random sample of the survivors, under attacks that share no assumption with sieve's pruning."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robench.attacks.base import Problem
from robench.attacks.criterion import Criterion
from robench.attacks.descent import cosine_sizes
from robench.attacks.sieve.boundary import attack_from_boundary
from robench.attacks.sieve.random_search import SearchRound
from robench.attacks.sieve.rounds import Rounds
from robench.attacks.state import AttackState, CandidateBatch, StepSchedule
from robench.attacks.threats import Linf

RECHECKS = 128
SEARCHED_SHARE = 3 / 16
NEAR_MISS = 0.025
"""An image whose relative gap is at most this has had the long rounds, so it was not pruned."""
FROM_BOUNDARY = ((1, 20), (1 / 8, 40))
SOFTNESS = 0.7
SEARCH_ROUNDS = (
    (SearchRound(100, 1, (0.7, 0.18), from_stripes=True), 0.6, 1 / 2),
    (SearchRound(400, 1, (0.4, 0.08)), 1.02, 1 / 4),
)
"""(round, multiple, share): the search goes on if it beats `multiple` × the gradients' gain on `share` of images."""
UNBOUNDED_IMAGES = 6


@dataclass(frozen=True)
class Recheck:
    pruned: Tensor
    """The images of the sample that the rounds had pruned."""
    passed: bool
    """None of those broke."""
    search_competes: bool
    """Random search broke an image, or got further than gradients did on many."""


def recheck(state: AttackState, count: int, rank: int) -> Recheck:
    """Examples that it finds are kept in `state`. Each `rank` gives different starting points."""
    survivors = state.survivors()
    sample = survivors[torch.randperm(len(survivors), device=survivors.device)[:count]]
    pruned = sample[state.nearest_classes()[0][sample, 0] > NEAR_MISS]
    # The search comes first: it is compared with the rounds' gains, which the boundary attack changes.
    competes = _search_competes(state, _for_search(state, sample, math.ceil(SEARCHED_SHARE * count)))
    if state.model.has_gradients:
        attack_from_boundary(state, sample[~state.broken[sample]], rank, FROM_BOUNDARY, SOFTNESS)
    return Recheck(pruned, not state.broken[pruned].any(), competes)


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
    for search, multiple, share in SEARCH_ROUNDS:
        Rounds(searched).run_on(search, ahead, ahead)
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


def survives_unbounded_attack(problem: Problem) -> bool:
    """A sanity check (Carlini et al., 2019): at ε = 1 every image can be broken, unless the gradients mislead.

    Neither the images nor the steps depend on the seed.
    """
    x = problem.model.sample[:UNBOUNDED_IMAGES]
    scores = problem.model.exact(x)
    state = AttackState(
        replace(problem, threat=Linf(1), x_clean=x, criterion=Criterion(scores.argmax(1)), clean_scores=scores)
    )
    for start, softness in ((x, ()), (torch.full_like(x, 0.5), (0.5,) * 20)):
        batch = CandidateBatch(state, state.survivors())
        schedule = StepSchedule(cosine_sizes(40, 0.1), state.threat.momentum, precise=True, softness=softness)
        batch.descend(start[batch.images], schedule)
    return 2 * len(state.survivors()) > len(x)
