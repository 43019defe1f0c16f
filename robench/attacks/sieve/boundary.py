"""An attack that starts on the wrong side of the decision boundary and works inwards, as DDN and FMN do.

It never looks at the scores near the clean image, so it shares no assumption with sieve's pruning.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from robench.attacks.descent import GradFn, accelerated, cosine_sizes
from robench.attacks.state import AttackState, CandidateBatch
from robench.attacks.threats import per_image

BISECTIONS = 6
MIN_SHRINK_RATE = 0.1
"""The least by which the logarithm of a radius falls in the first step."""
MIN_STEP = 0.1
"""As a share of the first step."""

Stages = Sequence[tuple[float, int]]
"""For each stage, the share of the images that take part, nearest to breaking first, and the number of steps."""


def attack_from_boundary(state: AttackState, images: Tensor, rank: int, stages: Stages, softness: float) -> None:
    """Each `rank` gives different starting points."""
    images, starts = _starts(state, images, rank)
    if len(images):
        batch = _BoundaryBatch(state, images, starts)
        for share, steps in stages:
            batch.approach(batch.nearest(share), steps, softness)


def _starts(state: AttackState, images: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The nearest image of the `rank`-th nearest wrong class. With too few classes, the next nearest image."""
    others, classes = state.problem.neighbours()
    distances = torch.cdist(state.x_clean[images].flatten(1), others.flatten(1))
    distances.masked_fill_(~state.criterion.subset(images).is_reached(classes[:, None]).T, torch.inf)
    choice, found = distances.argmin(1), distances.amin(1).isfinite()
    unused = distances.clone()
    for _ in range(rank):
        unused.scatter_(1, choice[:, None], torch.inf)
        distances.masked_fill_(classes == classes[choice, None], torch.inf)
        distances = torch.where(distances.amin(1, keepdim=True).isfinite(), distances, unused)
        choice = torch.where(distances.amin(1).isfinite(), distances.argmin(1), choice)
    return images[found], others[choice[found]]


class _BoundaryBatch(CandidateBatch):
    """`points` lie within ε. `closest` is each image's nearest misclassified point, at `distances`, maybe beyond ε."""

    def __init__(self, state: AttackState, images: Tensor, starts: Tensor) -> None:
        super().__init__(state, images)
        threat = state.threat
        score = state.model.scorer(threat, precise=state.precise)
        self.closest, self.distances = starts, threat.distance(starts, self.x_clean)
        low = torch.zeros_like(self.values)
        for _ in range(BISECTIONS):
            middle = (low + self.distances) / 2
            x = threat.project_within(starts.clone(), self.x_clean, middle)
            wrong = self.loss(score(x), self.candidates) < 0
            low, self.distances = torch.where(wrong, low, middle), torch.where(wrong, middle, self.distances)
            self.closest = torch.where(per_image(wrong), x, self.closest)

    def nearest(self, share: float) -> Tensor:
        unbroken = self.candidates[~self.state.broken[self.images]]
        return unbroken[self.distances[unbroken].argsort(stable=True)[: math.ceil(share * len(self.candidates))]]

    def approach(self, rows: Tensor, steps: int, softness: float) -> None:
        """Margin steps, in a ball that shrinks towards ε while the point is misclassified and grows while it is not."""
        state, threat = self.state, self.state.threat
        radii = self.distances.clamp_min(threat.eps)
        x = threat.project_within(self.closest.clone(), self.x_clean, radii)
        velocity = torch.zeros_like(x)
        # Fast enough to reach ε in half the steps.
        shrink_rate = ((radii / threat.eps).log() * 2 / steps).clamp_min(MIN_SHRINK_RATE)

        def advance(grad_fn: GradFn, size: float, part: slice) -> None:
            some = rows[part]
            here, x_clean = x[some], self.x_clean[some]
            scores, gradient = grad_fn(here, some)
            inside = radii[some] <= threat.eps
            self.see(some[inside], here[inside], scores[inside])
            wrong, distances = self.loss(scores, some) < 0, threat.distance(here, x_clean)
            closer = wrong & (distances < self.distances[some])
            self.closest[some[closer]], self.distances[some[closer]] = here[closer], distances[closer]
            growth = (shrink_rate[some] * torch.where(wrong, -size, size / 2)).exp()
            radii[some] = (radii[some] * growth).clamp_min(threat.eps)
            gradient = accelerated(velocity, some, gradient.nan_to_num(0, 0, 0), threat.momentum)
            x[some] = threat.step_within(here, gradient, size, x_clean, radii[some])

        for size in cosine_sizes(steps, 1):
            if not len(rows):
                break
            soft = softness * size**2 if size > 0.3 else 0
            grad_fn = state.model.grad_fn(self.loss, threat, precise=state.precise, softness=soft)
            state.model.batcher.run(len(rows), partial(advance, grad_fn, max(size, MIN_STEP)))
            rows = self.unfinished(rows)
        self.finish()
