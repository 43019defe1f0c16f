"""The attack behind `--access`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robench.attacks.base import Attack, Problem
from robench.attacks.queries.labels import search_labels
from robench.attacks.queries.oracle import Oracle, Rounding
from robench.attacks.queries.proposals import Proposals
from robench.attacks.queries.scores import search_scores
from robench.attacks.queries.state import Search
from robench.models.classifier import Access
from robench.results.attack import RANDOM_SEARCH


@dataclass(frozen=True)
class RandomSearch(Attack):
    """All ε share an image's queries: each goes on from the example found at the next larger one."""

    name: str = RANDOM_SEARCH
    weak = False
    nested = True
    knows_reject_class = True
    needs = Access.LABELS
    columns = ("queries",)

    def run(self, problem: Problem, rounding: Rounding | None = None) -> Tensor:
        """With `rounding`, an example counts only if it works once it is rounded."""
        log, images, x_clean = problem.log.queries, problem.images, problem.x_clean
        if log.spent is None or log.directions is None:
            log.directions = torch.zeros_like((problem.whole or problem).x_clean)
            log.spent = torch.zeros(len(log.directions), dtype=torch.int64, device=x_clean.device)
        oracle, proposals = Oracle(problem, log.spent[images], rounding), Proposals(problem)
        search = Search(oracle.all_rows, x_clean, log.directions[images], oracle.clean_rivals)
        broken = torch.zeros_like(oracle.all_rows, dtype=torch.bool)
        if problem.model.access == Access.SCORES:
            search_scores(oracle, proposals, search, broken)
        if (left := ~broken & oracle.has_queries(search.rows)).any():
            search_labels(oracle, Proposals(problem), search, left, broken)
        log.spent[images], log.directions[images] = oracle.spent, search.direction
        problem.log.columns["queries"] = oracle.spent * broken
        return search.point(search.direction, problem.threat.eps)
