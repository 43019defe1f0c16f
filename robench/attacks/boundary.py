"""An attack that starts on the wrong side of the decision boundary and works inwards, as DDN and FMN do.

It never looks at the scores near the clean image, so it shares no assumption with sieve's pruning.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from robench.attacks.descent import Slope, accelerated, cosine_sizes
from robench.attacks.rounds import MOMENTUM
from robench.attacks.standings import Race, Standings
from robench.attacks.threats import per_image

BISECTIONS = 6
SLOWEST_PACE = 0.1
"""The least by which the logarithm of a radius falls in a first step."""
SMALLEST_STEP = 0.1
"""As a share of the first."""

Schedule = Sequence[tuple[float, int]]
"""For each stage, the share of the lanes that take part, nearest first, and their steps."""


def attack_from_boundary(standings: Standings, images: Tensor, rank: int, schedule: Schedule, softness: float) -> None:
    """Each `rank` has other starting points."""
    images, starts = _starts(standings, images, rank)
    if len(images):
        race = _BoundaryRace(standings, images, starts)
        for share, steps in schedule:
            race.approach(race.nearest(share), steps, softness)


def _starts(standings: Standings, images: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The nearest image of the `rank`-th nearest wrong class. With too few classes, the next nearest image."""
    others, classes = standings.job.neighbours()
    distances = torch.cdist(standings.origin[images].flatten(1), others.flatten(1))
    distances.masked_fill_(~standings.goal.subset(images).is_reached(classes[:, None]).T, torch.inf)
    choice, found = distances.argmin(1), distances.amin(1).isfinite()
    unused = distances.clone()
    for _ in range(rank):
        unused.scatter_(1, choice[:, None], torch.inf)
        distances.masked_fill_(classes == classes[choice, None], torch.inf)
        distances = torch.where(distances.amin(1, keepdim=True).isfinite(), distances, unused)
        choice = torch.where(distances.amin(1).isfinite(), distances.argmin(1), choice)
    return images[found], others[choice[found]]


class _BoundaryRace(Race):
    """`points` lie within ε, as in any race. `closest` is each lane's nearest misclassified point, at `distances`."""

    def __init__(self, standings: Standings, images: Tensor, starts: Tensor) -> None:
        super().__init__(standings, images)
        threat = standings.threat
        score = standings.probe.scorer(threat, precise=standings.precise)
        low, self.closest, self.distances = torch.zeros_like(self.values), starts, threat.distance(starts, self.origin)
        for _ in range(BISECTIONS):
            middle = (low + self.distances) / 2
            x = threat.project_within(starts.clone(), self.origin, middle)
            wrong = self.loss(score(x), self.lanes) < 0
            low, self.distances = torch.where(wrong, low, middle), torch.where(wrong, middle, self.distances)
            self.closest = torch.where(per_image(wrong), x, self.closest)

    def nearest(self, share: float) -> Tensor:
        standing = self.lanes[~self.standings.broken[self.images]]
        return standing[self.distances[standing].argsort(stable=True)[: math.ceil(share * len(self.lanes))]]

    def approach(self, rows: Tensor, steps: int, softness: float) -> None:
        """Margin steps, in a ball that shrinks towards ε while the point is misclassified and grows while it is not."""
        standings, threat = self.standings, self.standings.threat
        radii = self.distances.clamp_min(threat.eps)
        x, velocity = threat.project_within(self.closest.clone(), self.origin, radii), torch.zeros_like(self.origin)
        # Enough to arrive in half the steps.
        pace = ((radii / threat.eps).log() * 2 / steps).clamp_min(SLOWEST_PACE)

        def advance(slope: Slope, size: float, part: slice) -> None:
            some = rows[part]
            here, origin = x[some], self.origin[some]
            scores, gradient = slope(here, some)
            inside = radii[some] <= threat.eps
            self.see(some[inside], here[inside], scores[inside])
            wrong, distances = self.loss(scores, some) < 0, threat.distance(here, origin)
            closer = wrong & (distances < self.distances[some])
            self.closest[some[closer]], self.distances[some[closer]] = here[closer], distances[closer]
            radii[some] = (radii[some] * (pace[some] * torch.where(wrong, -size, size / 2)).exp()).clamp_min(threat.eps)
            direction = threat.direction(accelerated(velocity, some, gradient.nan_to_num(0, 0, 0), MOMENTUM))
            x[some] = threat.project_within(here - direction * per_image(size * radii[some]), origin, radii[some])

        for size in cosine_sizes(steps, 1):
            if not len(rows):
                break
            soft = softness * size**2 if size > 0.3 else 0
            slope = standings.probe.slope(self.loss, threat, precise=standings.precise, softness=soft)
            standings.probe.batcher.run(len(rows), partial(advance, slope, max(size, SMALLEST_STEP)))
            rows = self.unfinished(rows)
        self.finish()
