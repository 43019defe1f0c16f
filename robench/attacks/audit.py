"""The audit: does a search that knows nothing of gradients get further than they did?"""

import torch
from torch import Tensor

from robench.attacks.findings import Finding
from robench.attacks.rounds import Descent, Rounds, Search
from robench.attacks.standings import Race, Standings

CONTROL = Descent(steps=20, band=1, restarts=1)
CLEARLY_DISMISSED = 0.2
CLEAR_LEAD = 0.01

# A heat of search, the gradients' rematch, and the share of their gain that the search needs in order to go on.
HEATS = (
    (Search(100, 1, (0.5, 0.15), afresh=True), Descent(steps=10, band=1), 0.6),
    (Search(400, 1, (0.3, 0.06)), Descent(steps=30, band=1, restarts=3), 1.0),
)


def audit(rounds: Rounds) -> None:
    """Audits random survivors. Near misses alone would not do: masked images look far from breaking."""
    standings, notes = rounds.standings, rounds.standings.job.notes
    survivors = standings.survivors()
    images = survivors[torch.randperm(len(survivors), device=survivors.device)[: notes.audits_left]]
    notes.audits_left -= len(images)
    if not len(images):
        return
    remaining, nearest = standings.remaining()[images].min(1)
    rounds.race(CONTROL, images, nearest)

    searched = Standings(standings.job.subset(images))
    contenders = searched.everyone
    for heat, rematch, share in HEATS:
        Rounds(searched).race(heat, contenders, contenders)
        contenders = contenders[_leads(searched, standings, images, share)[contenders] > 0]
        # Most survivors had only a few steps, so the gradients get a fair try at the class that the search found.
        rounds.race(rematch, images[contenders], searched.lowest_gaps[contenders].argmin(1))
        contenders = contenders[_leads(searched, standings, images, share)[contenders] > 0]

    if (standings.broken[images] & (remaining > CLEARLY_DISMISSED)).any():
        notes.findings.add(Finding.UNSETTLED)
    leading = _leads(searched, standings, images, 1.0) > CLEAR_LEAD
    if leading.any():
        notes.findings.add(Finding.SEARCH_WON)
    found = Race(standings, images)
    found.keep_better(found.lanes, searched.best, searched.best_margin)
    found.unfinished(found.lanes)


def _leads(searched: Standings, standings: Standings, images: Tensor, share: float) -> Tensor:
    """By how much of the clean margin the search's gain exceeds `share` of the gradients'."""
    clean = searched.clean_gaps.amin(1)
    by_search, by_gradients = clean - searched.best_margin, clean - standings.lowest_gaps[images].amin(1)
    # Where ε moves the margin a long way, a hair's lead is chance.
    lead = (by_search - share * by_gradients) / torch.maximum(clean, by_gradients)
    return lead.masked_fill(standings.broken[images], -1)
