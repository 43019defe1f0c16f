"""The audit: does a search that knows nothing of gradients get further than they did?"""

from dataclasses import replace

import torch
from torch import Tensor

from robench.attacks.descent import cosine_sizes
from robench.attacks.findings import Finding
from robench.attacks.goal import Goal
from robench.attacks.job import Job
from robench.attacks.rounds import MOMENTUM, Descent, Rounds, Search
from robench.attacks.standings import Race, Standings, Walk
from robench.attacks.threats import Linf

CONTROL = Descent(steps=20, band=1, restarts=1)
CLEARLY_DISMISSED = 0.2
UNLIMITED_IMAGES = 6

# A heat of search, the gradients' rematch, and the share of their gain that the search needs in order to go on.
HEATS = (
    (Search(100, 1, (0.7, 0.18), afresh=True), Descent(steps=10, band=1), 0.6),
    (Search(400, 1, (0.4, 0.08)), Descent(steps=30, band=1, restarts=3, precise=True), 1.02),
)


def audit(rounds: Rounds) -> None:
    standings, notes = rounds.standings, rounds.standings.job.notes
    images = _choose(standings, notes.audits_left)
    notes.audits_left -= len(images)
    if not len(images):
        return
    remaining, nearest = (values[images, 0] for values in standings.rivals())
    rounds.race(CONTROL, images, nearest)
    if _stands_unlimited_attack(standings.job.subset(images[-UNLIMITED_IMAGES:])):
        notes.findings.add(Finding.UNBREAKABLE)

    searched = Standings(standings.job.subset(images))
    contenders = searched.everyone
    for heat, rematch, share in HEATS:
        Rounds(searched).race(heat, contenders, contenders)
        contenders = _ahead(searched, standings, images, contenders, share)
        # Most survivors had only a few steps, so the gradients get a fair try at the class that the search found.
        rounds.race(rematch, images[contenders], searched.lowest_gaps[contenders].argmin(1))
        contenders = _ahead(searched, standings, images, contenders, share)

    if len(contenders):
        notes.findings.add(Finding.SEARCH_WON)
    if (standings.broken[images] & (remaining > CLEARLY_DISMISSED)).any():
        notes.findings.add(Finding.UNSETTLED)
    found = Race(standings, images)
    found.keep_better(found.lanes, searched.best, searched.best_margin)
    found.unfinished(found.lanes)


def _choose(standings: Standings, count: int) -> Tensor:
    """A quarter are the survivors that gradients moved least, the rest are random. Near misses would reveal nothing."""
    survivors = standings.survivors()
    least_moved, others = survivors[standings.gains()[survivors].argsort(stable=True)].tensor_split([count // 4])
    others = others[torch.randperm(len(others), device=others.device)]
    return torch.cat([least_moved, others])[:count]


def _stands_unlimited_attack(job: Job) -> bool:
    """Scores can mislead search and gradients alike. But nothing stands an attack that may make any image at all."""
    standings = Standings(replace(job, threat=Linf(1), goal=Goal(job.goal.labels)))
    race = Race(standings, standings.survivors())
    race.descend(race.origin, Walk(cosine_sizes(40, 0.1), MOMENTUM, precise=True))
    return 2 * len(standings.survivors()) > len(standings.everyone)


def _ahead(searched: Standings, standings: Standings, images: Tensor, contenders: Tensor, share: float) -> Tensor:
    """The contenders on which the search gained more than `share` of what the gradients did, scored in float32."""
    contenders = contenders[~standings.broken[images[contenders]]]
    if not len(contenders):
        return contenders
    clean = searched.clean_gaps[contenders].amin(1)
    by_search, by_gradients = (
        clean - searched.goal.margin(standings.probe.logits(points), contenders)
        for points in (searched.best[contenders], standings.best[images[contenders]])
    )
    return contenders[by_search > share * by_gradients + searched.cushion[contenders]]
