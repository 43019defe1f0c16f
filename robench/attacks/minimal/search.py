"""Margin descent in a ball whose radius follows the decision boundary, for a candidate: an image and one wrong class."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from robench.attacks.base import Problem
from robench.attacks.descent import GradientMonitor, accelerated, cosine_sizes
from robench.attacks.findings import Finding
from robench.attacks.minimal.steps import projected_step
from robench.attacks.sieve.rounds import MOMENTUM
from robench.attacks.state import AttackState
from robench.attacks.threats import L0, TINY, Sparse, per_image

MIN_PACE = 0.015
"""The pace of a descent falls from 1 to this. It scales the steps, and the changes of radius."""
SOFT_SHARE, LAST_SOFTNESS = 0.6, 0.05
MAX_RESIZE = 0.6
"""The most that one step changes the logarithm of a radius."""
OVERSHOOT, OVERSHOOT_UNTIL_FOUND = 0.03, 0.1
"""How far beyond the boundary a step aims, as a share of the radius, so that its point is often an example."""
UNDERCUT = 0.002
"""How far a radius stays below the nearest example, so that any example that is found is a nearer one."""
STRETCHES = (1, 1.001, 1.03)
"""Of a perturbation, until the unmodified model confirms it."""


@dataclass(frozen=True)
class Descent:
    steps: int
    first_size: float = 1.0
    """In units of the radius."""
    softness: float = 0.0
    """Of the activations in the first step."""
    restart: bool = False
    """It starts from a random point, and not from the image's nearest example."""


class Search:
    """`nearest` holds each image's nearest example, at `distances`. Without one, that is the clean image and ∞.

    `estimates` are the distances at which each wrong class would win, going by the points seen so far.
    """

    def __init__(self, problem: Problem, nearest: Tensor) -> None:
        self.state = state = AttackState(problem)
        self.model, self.threat, self.x_clean = state.model, state.threat, state.x_clean
        self.nearest, self.distances = nearest.clone(), distances_of(problem, nearest)
        self.estimates = torch.where(state.clean_gaps.isfinite(), self.threat.eps, torch.inf)

    @torch.no_grad()
    def descend(self, descent: Descent, images: Tensor, columns: Tensor | None = None) -> None:
        """Lowers the gaps in `columns`, or without them the cross-entropy."""
        state, model, threat = self.state, self.model, self.threat
        criterion, x_clean = state.criterion, self.x_clean[images]
        confirmed = self.nearest.clone(), self.distances.clone()
        rows = torch.arange(len(images), device=images.device)

        def loss(scores: Tensor, rows: Tensor) -> Tensor:
            if columns is None and step:
                return criterion.cross_entropy(scores, images[rows], standardised=True)
            gaps = criterion.gaps(scores, images[rows])
            return gaps.amin(1) if columns is None else gaps.gather(1, columns[rows, None])[:, 0]

        def grad_fn(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            once = model.grad_fn(loss, threat, precise=True, softness=softness[step] if step < len(softness) else 0)
            scores, gradient = zip(*model.batcher.run(len(x), lambda part: once(x[part], rows[part])), strict=True)
            return torch.cat(scores), torch.cat(gradient)

        soft_steps = int(SOFT_SHARE * descent.steps)
        softness = np.geomspace(descent.softness, LAST_SOFTNESS, soft_steps).tolist() if descent.softness else []
        radii = torch.where(self.distances.isfinite(), self.distances, self.estimates.amin(1))[images]
        x = self.nearest[images]
        if descent.restart:
            x = threat.step_within(x_clean, torch.randn_like(x), 1, x_clean, radii)
        monitor, velocity = GradientMonitor(grad_fn, x_clean), torch.zeros_like(x)
        for step, pace in enumerate(max(size, MIN_PACE) for size in cosine_sizes(descent.steps, 1)):
            scores, gradient = monitor(x, rows)
            gradient.nan_to_num_(0, 0, 0)
            gaps, lengths = self._see(images, x, scores)
            aimed = (gaps.argmin(1) if columns is None else columns)[:, None]
            gap = gaps.gather(1, aimed)[:, 0]
            gain = state.clean_gaps[images].gather(1, aimed)[:, 0] - gap
            if columns is not None:  # where the scores fall off a cliff, the gain so far understates their slope
                gain = gain.maximum(((x_clean - x) * gradient).sum((1, 2, 3)))
            radii = self._resized(images, radii, gap, gain, pace)
            if columns is None and not step:
                radii = torch.where(lengths > 0, radii, self._linear_radii(x_clean, gap, gradient))
            gradient = accelerated(velocity, rows, gradient, MOMENTUM)
            if descent.restart and threat.jitter:
                gradient *= torch.randn_like(x[:, :1]).mul_(threat.jitter * pace).exp_()
            x = projected_step(threat, x, gradient, descent.first_size * pace, x_clean, radii)
        self._see(images, x, model.scorer(threat, precise=True)(x))
        self._confirm(*confirmed)
        if monitor.any_not_finite:
            state.problem.log.findings.add(Finding.BAD_GRADIENT)

    def _see(self, images: Tensor, x: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Keeps the nearer examples and estimates. Returns the gaps and distances of `x`."""
        state = self.state
        gaps = state.criterion.gaps(scores, images).nan_to_num_(-torch.inf, torch.inf, -torch.inf)
        lengths = self.threat.distance(x, self.x_clean[images])
        found = lengths.masked_fill(gaps.amin(1) >= -state.margin_tolerance[images], torch.inf)
        order = found.argsort(stable=True)
        first = torch.full_like(state.all_images, len(order) - 1)
        best = order[first.scatter_reduce_(0, images[order], torch.arange(len(order), device=x.device), "amin")]
        nearer = (images[best] == state.all_images) & (found[best] < self.distances)
        self.nearest[nearer], self.distances[nearer] = x[best[nearer]], found[best[nearer]]
        # As in sieve, the gain towards any class counts for all, since the steps were aimed at only one of them.
        gain = (state.clean_gaps[images] - gaps).nan_to_num_(0, 0, 0).amax(1, keepdim=True)
        estimates = lengths[:, None] * (1 + gaps / gain.clamp_min(0))
        estimates = torch.where(estimates > 0, estimates, torch.inf)
        self.estimates.scatter_reduce_(0, images[:, None].expand_as(gaps), estimates, "amin")
        return gaps, lengths

    def _resized(self, images: Tensor, radii: Tensor, gap: Tensor, gain: Tensor, pace: float) -> Tensor:
        """A secant step towards the radius at which `gap` closes. It stays below the image's nearest example."""
        distances = self.distances[images]
        limit = MAX_RESIZE * torch.where(distances.isinf(), 1, pace)
        change = ((gap + 2 * self.state.margin_tolerance[images]) / gain.clamp_min(TINY)).nan_to_num_(-1)
        if isinstance(self.threat, Sparse):  # the last pixel gains far less than the mean one
            change *= 2
        change = (change + OVERSHOOT * pace).clamp_(-limit, limit)
        radii = (radii * (change + OVERSHOOT_UNTIL_FOUND * distances.isinf()).exp()).clamp_max(self.threat.eps)
        if isinstance(self.threat, L0):
            return radii.minimum(distances - 1).clamp_min(1)
        return radii.minimum(distances * (1 - UNDERCUT * pace))

    def _linear_radii(self, x_clean: Tensor, gap: Tensor, gradient: Tensor) -> Tensor:
        """Where a linear model would close `gap`."""
        usual = torch.full_like(gap, self.threat.usual_eps)
        gain = ((x_clean - self.threat.step_within(x_clean, gradient, 1, x_clean, usual)) * gradient).sum((1, 2, 3))
        return (usual * gap / gain).nan_to_num_(torch.inf).clamp(self.threat.rounding, self.threat.eps / 4)

    def _confirm(self, earlier: Tensor, earlier_distances: Tensor) -> None:
        """The steps ran on a faster copy of the model. What the real one does not confirm gives way to `earlier`."""
        state = self.state
        images = state.all_images[self.distances < earlier_distances]
        claimed, self.nearest, self.distances = self.nearest, earlier, earlier_distances
        for stretch in STRETCHES:
            if not len(images):
                return
            x = self.x_clean[images].lerp(claimed[images], stretch).clamp_(0, 1)
            lengths = self.threat.distance(x, self.x_clean[images])
            fails = state.criterion.margin(self.model.logits(x), images) >= -state.margin_tolerance[images]
            kept = ~fails & (lengths < self.distances[images])
            self.nearest[images[kept]], self.distances[images[kept]] = x[kept], lengths[kept]
            images = images[fails]


def distances_of(problem: Problem, nearest: Tensor) -> Tensor:
    """∞ where `nearest` is the clean image."""
    distances = problem.threat.distance(nearest, problem.x_clean)
    return distances.masked_fill_(distances == 0, torch.inf)
