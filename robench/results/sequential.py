"""What a random sample of a data set says about the whole, however often one looks while the sample grows.

Each is a likelihood ratio of a mixture of totals against one total, for sampling without replacement (Waudby-Smith and
Ramdas, 2020). By Ville's inequality, it ever reaches 1/risk against the true total with probability at most `risk`.
"""

import numpy as np
from scipy.special import gammaln, logsumexp

NEAREST_ALTERNATIVE = 0.01
"""As a share of the population. Nearer totals take most of it to tell apart, so they get little weight."""


def _log_likelihoods(hits: int, seen: int, population: int) -> np.ndarray:
    """Of the sample, up to a constant, for each total from 0 to `population`."""
    totals, misses = np.arange(hits, population - (seen - hits) + 1), seen - hits
    values = np.full(population + 1, -np.inf)
    values[totals] = gammaln(totals + 1) - gammaln(totals - hits + 1)
    values[totals] += gammaln(population - totals + 1) - gammaln(population - totals - misses + 1)
    return values


def total_bounds(hits: int, seen: int, population: int, risk: float) -> tuple[int, int]:
    """A confidence sequence for the population's number of hits, from Jeffreys' prior."""
    likelihoods, totals = _log_likelihoods(hits, seen, population), np.arange(population + 1)
    weights = ((totals + 0.5) * (population - totals + 0.5)) ** -0.5
    plausible = totals[likelihoods > logsumexp(likelihoods, b=weights / weights.sum()) + np.log(risk)]
    return int(plausible[0]), int(plausible[-1])


def reaches(needed: int, hits: int, seen: int, population: int, risk: float) -> bool | None:
    """Whether the population has at least `needed` hits, or None while that is open."""
    if hits >= needed or hits + population - seen < needed:
        return hits >= needed
    likelihoods = _log_likelihoods(hits, seen, population)
    above, below = likelihoods[needed:], likelihoods[needed - 1 :: -1]
    for answer, (own, other) in {True: (above, below), False: (below, above)}.items():
        # Every scale of distance has about the same weight. The nearest total is the other side's best case.
        weights = 1 / (np.arange(len(own)) + NEAREST_ALTERNATIVE * population)
        if logsumexp(own, b=weights / weights.sum()) >= other[0] - np.log(risk):
            return answer
    return None
