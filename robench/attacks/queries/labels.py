"""Random search from outside the ball, which keeps each change that is adversarial at a smaller radius.

As in Chen and Gu's RayS, one query rejects a change. Only after a success is the new radius measured, and only as
finely as the recent successes warrant. Radii are logarithms, and 0 is ε.
"""

import math
from dataclasses import dataclass
from functools import partial
from itertools import count

import torch
from torch import Tensor

from robench.attacks.queries.oracle import Oracle
from robench.attacks.queries.proposals import Proposals
from robench.attacks.queries.state import Search
from robench.attacks.threats import TINY, per_image

GROWTH = 0.12
"""Of the radius, with each query until one is adversarial."""
FIRST_PRECISION, PRECISIONS = 0.1, (0.002, 0.3)
COARSER, FINER = 1.2, 0.95
"""After a change that succeeds and one that fails. They balance when about one in five succeeds."""


@dataclass
class _LabelSearch(Search):
    high: Tensor
    """`direction` is adversarial at this radius."""
    low: Tensor
    """And it is not at this one, or this is -∞."""
    precision: Tensor
    """How near each other the two are brought before a change is tried."""
    stride: Tensor


def search_labels(oracle: Oracle, proposals: Proposals, whole: Search, wanted: Tensor, broken: Tensor) -> None:
    """Updates the `wanted` rows of `whole` and `broken`."""
    eps = oracle.problem.threat.eps
    search = _first_examples(oracle, proposals, whole.subset(wanted))
    while True:
        is_done = (search.high <= 0) | ~oracle.has_queries(search.rows)
        if is_done.any():
            done, search = search.subset(is_done), search.subset(~is_done)
            whole.direction[done.rows], broken[done.rows] = done.direction, done.high <= 0
        if not len(search):
            return
        high, low = search.high, search.low
        measures = high - low > search.precision
        radius = torch.where(measures, torch.maximum(high - search.stride, (high + low) / 2), low).clamp_min(0)
        direction = proposals.next(search, eps * radius.exp())
        direction[measures] = search.direction[measures]
        margins, rivals = oracle.ask(search.rows, search.point(direction, eps * radius.exp()))
        fools = margins == -torch.inf
        search.accept(fools, direction, rivals)
        improved = fools & ~measures
        proposals.reward(float(improved.sum() / ((~measures).sum() + 1)))
        search.high = torch.where(fools, radius, high)
        search.low = torch.where(fools, low.masked_fill(improved, -torch.inf), radius)
        factor = torch.where(measures, 1, torch.where(fools, COARSER, FINER))
        search.precision = (search.precision * factor).clamp(*PRECISIONS)
        search.stride = torch.where(measures, 2 * search.stride, search.precision / 2)


def _first_examples(oracle: Oracle, proposals: Proposals, whole: Search) -> _LabelSearch:
    """Tries a few kinds of direction in turn, at a growing radius, and in the end images of another class."""
    threat, high = oracle.problem.threat, torch.full_like(oracle.clean_margins[whole.rows], torch.inf)
    widest = math.log(threat.diameter(whole.x_clean) / threat.eps)
    search = _LabelSearch(**vars(whole), high=high, low=-high, precision=high, stride=high)
    known = [whole.direction.clone()] if whole.direction.any() else []  # from a larger ε
    transfers, plain = proposals.transfers(), [partial(proposals.plain, striped=one) for one in (False, True)]
    for tries in count():
        places = (search.high.isinf() & oracle.has_queries(search.rows)).nonzero()[:, 0]
        if not len(places):
            break
        left = search.subset(places)
        if (turn := tries % (len(known) + len(plain))) == len(known) and (transfer := next(transfers, None)):
            known.append(torch.zeros_like(whole.direction).index_copy_(0, places, transfer(left)))
        direction = known[turn][places] if turn < len(known) else plain[turn - len(known)](left)
        radius = torch.full_like(left.high, min(GROWTH * max(tries + 1 - len(known) - len(plain), 0), widest))
        if GROWTH * tries > widest - 1 and tries % 3 == 2:
            offset = _of_another_class(oracle, left) - left.x_clean
            distance = threat.distance(offset, 0 * offset).clamp_min(TINY)
            direction, radius = offset / per_image(distance), (distance / threat.eps).log().clamp_min(0)
        margins, rivals = oracle.ask(left.rows, left.point(direction, threat.eps * radius.exp()))
        fools = margins == -torch.inf
        found = places[fools]
        search.direction[found], search.rivals[found], high[found] = direction[fools], rivals[fools], radius[fools]
    search.precision = torch.full_like(high, FIRST_PRECISION)
    search.stride = search.precision.clone()
    return search


def _of_another_class(oracle: Oracle, search: Search) -> Tensor:
    """A random image at hand that meets each image's criterion, or any if none does."""
    problem = oracle.problem.whole or oracle.problem
    meets = oracle.problem.criterion.subset(search.rows).is_reached(problem.clean_scores.argmax(1)[:, None])
    return problem.x_clean[(meets + torch.rand(meets.shape, device=meets.device)).argmax(0)]
