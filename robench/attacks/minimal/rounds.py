"""Rounds of descent, each on fewer of an image's wrong classes, and repeated on the images that they bring nearer."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robench.attacks.base import Problem
from robench.attacks.findings import Finding
from robench.attacks.minimal.search import Descent, Search
from robench.attacks.threats import L0, L1


@dataclass(frozen=True)
class Round:
    descent: Descent
    classes: int
    """The most candidates per image."""
    cutoff: float
    """A class takes part if its estimate is at most this share beyond the nearest example. The lowest always does."""
    repeat_above: float = 1.0
    """It is repeated, on one class, for the images whose distance it cuts by more than this share."""


WARM_UP = Descent(steps=6)
ROUNDS = (
    Round(Descent(4, softness=0.5), classes=9, cutoff=0.8),
    Round(Descent(12, softness=2, restart=True), classes=3, cutoff=0.2, repeat_above=0.05),
    Round(Descent(30, softness=3, restart=True), classes=2, cutoff=0.04, repeat_above=0.02),
    Round(Descent(20, softness=0.5, restart=True), classes=1, cutoff=0, repeat_above=0.02),
    Round(Descent(20, first_size=0.3), classes=2, cutoff=0.01, repeat_above=0.01),
)
L1_ROUND = Round(Descent(10, to_vertex=True), classes=3, cutoff=0.1)
"""Projected steps cannot choose between pixels whose slopes are nearly equal."""
MAX_RUNS = 4
EXTENSION = (
    Round(Descent(40, first_size=0.3, softness=1, restart=True), classes=2, cutoff=0.01),
    Round(Descent(40, first_size=0.15, softness=0.5), classes=1, cutoff=0),
)
MAX_EXTENSIONS = 3
SETTLED = 0.005
"""Where the robustness curve is steep, tiny gains still lower it. The rounds go on while two lower it by more."""


def run_rounds(problem: Problem, nearest: Tensor) -> Tensor:
    """Examples at least as near as those in `nearest`, which holds the clean image where there is none yet."""
    search = Search(problem, nearest)
    search.descend(WARM_UP, search.state.all_images)
    history = []
    # In a sparse ball, steps towards one class say little about how near the others are.
    first = replace(ROUNDS[0], cutoff=ROUNDS[0].cutoff * search.threat.roughness)
    for round_ in (first, *ROUNDS[1:]):
        history.append(_run_while_it_gains(search, round_))
        problem.advance(1 / len(ROUNDS))
    for _ in range(MAX_EXTENSIONS):
        if _mean_drop(history[-3], history[-1]) <= SETTLED:
            break
        problem.log.findings.add(Finding.STILL_GAINING)
        history += [_run_while_it_gains(search, round_) for round_ in EXTENSION]
    if isinstance(search.threat, L1):
        _run_while_it_gains(search, L1_ROUND)
    return search.nearest


def _mean_drop(before: Tensor, after: Tensor) -> float:
    """How far the robustness curve fell, as a share of the images: the share of them that each one overtook."""
    return float(((after[:, None] <= before) & (before < before[:, None])).float().mean())


def _run_while_it_gains(search: Search, round_: Round) -> Tensor:
    """Returns the distances."""
    wanted = torch.ones_like(search.distances, dtype=torch.bool)
    for _ in range(MAX_RUNS):
        before = search.distances.clone()
        _run(search, round_, wanted)
        round_ = replace(round_, classes=1)
        wanted &= (search.distances < before * (1 - round_.repeat_above)) | search.distances.isinf()
    return search.distances.clone()


def _run(search: Search, round_: Round, wanted: Tensor) -> None:
    if isinstance(search.threat, L0):
        wanted = wanted & (search.distances > 1)
    estimates, columns = search.estimates.topk(min(round_.classes, search.estimates.shape[1]), largest=False)
    limit = (search.distances * (1 + round_.cutoff)).maximum(estimates[:, 0])
    images, ranks = ((estimates <= limit[:, None]) & estimates.isfinite() & wanted[:, None]).nonzero().unbind(1)
    most = search.state.candidates_at_once
    for start in range(0, len(images), most):
        some = slice(start, start + most)
        search.descend(round_.descent, images[some], columns[images[some], ranks[some]])
