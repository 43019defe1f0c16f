"""Random search on the surface of the ball, which keeps each change that lowers the margin."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from robench.attacks.queries.oracle import Oracle
from robench.attacks.queries.proposals import Proposals
from robench.attacks.queries.state import Search

MOST_TIES = 16
"""After this many queries in a row with the very same margin, an image's scores say no more than its label."""


@dataclass
class _ScoreSearch(Search):
    margins: Tensor
    ties: Tensor


def search_scores(oracle: Oracle, proposals: Proposals, whole: Search, broken: Tensor) -> None:
    """Updates `whole` and `broken`. An image that is left with queries has scores that do not move."""
    eps = oracle.problem.threat.eps
    search = _ScoreSearch(**vars(whole), margins=torch.full_like(oracle.clean_margins, torch.inf), ties=0 * whole.rows)
    starts = _starts(proposals, whole)
    while True:
        is_done = (search.margins == -torch.inf) | (search.ties >= MOST_TIES) | ~oracle.has_queries(search.rows)
        if is_done.any():
            done, search = search.subset(is_done), search.subset(~is_done)
            whole.direction[done.rows], broken[done.rows] = done.direction, done.margins == -torch.inf
        if not len(search):
            return
        start = next(starts, None)
        direction = start(search) if start else proposals.next(search, eps)
        margins, rivals = oracle.ask(search.rows, search.point(direction, eps))
        search.accept(margins < search.margins, direction, rivals)
        if not start:
            # An image that breaks gains what it had left.
            gains = (search.margins - margins.clamp_min(0)).nan_to_num(0, 0, 0).clamp_min(0)
            proposals.reward(float(gains.mean()) / proposals.scale**1.4)
        search.ties = (search.ties + 1) * (margins == search.margins)
        search.margins = search.margins.minimum(margins)


def _starts(proposals: Proposals, whole: Search) -> Iterator[Callable[[Search], Tensor]]:
    if whole.direction.any():  # from a larger ε
        yield lambda search: search.direction.clone()
    yield from proposals.transfers()
    for striped in (True, False):
        yield partial(proposals.plain, striped=striped)
