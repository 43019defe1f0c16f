"""Margin descent in a ball whose radius follows the decision boundary, as in DDN and FMN, but by secant steps."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from robench.attacks.base import Problem
from robench.attacks.criterion import rounding_margin, score_of
from robench.attacks.descent import GradientMonitor, accelerated, cosine_sizes
from robench.attacks.findings import Finding
from robench.attacks.projected_step import projected_momentum, projected_step
from robench.attacks.state import AttackState
from robench.attacks.threats import L0, TINY, Sparse

MIN_PACE = 0.015
"""The pace of a descent falls from 1 to this. It scales the steps and the four constants below."""
MAX_RESIZE = 0.6
"""The most that one step changes the logarithm of a radius."""
OVERSHOOT = 0.03
"""How far beyond the boundary a step aims, as a share of the radius, so that its point is often an example."""
UNDERCUT = 0.002
"""How far a radius stays below the nearest example, so that any example that is found is a nearer one."""
JITTER = 0.4
"""A restart in a sparse ball weights the pixels at random, or it would soon change the same ones as before."""
GROWTH_UNTIL_FOUND = 0.1
SOFT_SHARE, LAST_SOFTNESS = 0.6, 0.05
STRETCHES = (1, 1.001, 1.03)
"""Of a perturbation, until the unmodified model confirms it."""


@dataclass(frozen=True)
class Descent:
    steps: int
    first_size: float = 1.0
    softness: float = 0.0
    """Of the activations in the first step."""
    restart: bool = False
    """It starts from a random point, and not from the image's nearest example."""
    to_vertex: bool = False
    """In a sparse ball, each step goes to a vertex. That is exact where the model is linear."""


class Search:
    """`nearest` holds each image's nearest example, at `distances`. Without one, that is the clean image and ∞.

    `estimates` are the distances at which each wrong class would win, going by the points seen so far.
    """

    def __init__(self, problem: Problem, nearest: Tensor) -> None:
        self.problem, self.state = problem, AttackState(problem)
        self.model, self.threat, self.x_clean = problem.model, self.state.threat, problem.x_clean
        self.nearest, self.distances = nearest.clone(), distances_of(problem, nearest)
        self.estimates = torch.where(self.state.clean_gaps.isfinite(), self.threat.eps, torch.inf)
        # Examples end up right at the tolerance, so it must cover rounding even where an image's own logits are tiny.
        usual = self.model.logits(self.model.sample)
        rounding = (rounding_margin(usual) + 1e-6 * usual.amax(1).abs()).nanmedian().nan_to_num()
        self.tolerance = self.state.margin_tolerance.clamp_min(rounding)

    @torch.no_grad()
    def descend(self, descent: Descent, images: Tensor, columns: Tensor | None = None) -> None:
        """Lowers the gaps in `columns`. Without them, it lowers the margin once and then the cross-entropy."""
        model, threat, criterion = self.model, self.threat, self.problem.criterion

        def loss(scores: Tensor, rows: Tensor) -> Tensor:
            if columns is not None:
                return score_of(criterion.gaps(scores, images[rows]), columns[rows])
            if step == 0:
                return criterion.margin(scores, images[rows])
            return criterion.cross_entropy(scores, images[rows], standardised=True)

        def grad_fn(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            once = model.grad_fn(loss, threat, precise=True, softness=softness[step] if step < len(softness) else 0)
            scores, gradient = zip(*model.batcher.run(len(x), lambda part: once(x[part], rows[part])), strict=True)
            return torch.cat(scores), torch.cat(gradient)

        confirmed = self.nearest.clone(), self.distances.clone()
        soft_steps = int(SOFT_SHARE * descent.steps)
        softness = np.geomspace(descent.softness, LAST_SOFTNESS, soft_steps).tolist() if descent.softness else []
        radii = torch.where(self.distances.isfinite(), self.distances, self.estimates.amin(1))[images]
        x, x_clean, rows = self.nearest[images], self.x_clean[images], torch.arange(len(images), device=images.device)
        if descent.restart:
            x = threat.step_within(x_clean, torch.randn_like(x), 1, x_clean, radii)
        monitor, velocity = GradientMonitor(grad_fn, x_clean), torch.zeros_like(x)
        for step, pace in enumerate(max(size, MIN_PACE) for size in cosine_sizes(descent.steps, 1)):
            scores, gradient = monitor(x, rows)
            gradient.nan_to_num_(0, 0, 0)
            gaps = self._see(images, x, scores)
            aimed = gaps.argmin(1) if columns is None else columns
            gap = score_of(gaps, aimed)
            gain = self.state.clean_gaps[images, aimed] - gap
            if columns is not None:  # where the scores fall off a cliff, the gain so far understates their slope
                gain = gain.maximum(_linear_gain(gradient, x, x_clean))
            radii = self._resized(images, radii, gap, gain, pace)
            if columns is None and step == 0:
                radii = torch.where(self.distances[images].isinf(), self._linear_radii(x_clean, gap, gradient), radii)
            gradient = accelerated(velocity, rows, gradient, projected_momentum(threat))
            if descent.restart and isinstance(threat, Sparse):
                gradient *= torch.randn_like(x[:, :1]).mul_(JITTER * pace).exp_()
            if descent.to_vertex:
                x = threat.step_within(x, gradient, 1, x_clean, radii)
            else:
                x = projected_step(threat, x, gradient, descent.first_size * pace, x_clean, radii)
        self._see(images, x, model.scorer(threat, precise=True)(x))
        if monitor.any_not_finite:
            self.problem.log.findings.add(Finding.BAD_GRADIENT)
        # The steps ran on a faster copy of the model.
        claimed, (self.nearest, self.distances) = self.nearest, confirmed
        self.confirm(claimed)

    def confirm(self, claimed: Tensor) -> None:
        """Keeps those of `claimed`, one per image, that are nearer and fool the unmodified model."""
        images = self.state.all_images[distances_of(self.problem, claimed) < self.distances]
        for stretch in STRETCHES:
            if not len(images):
                return
            x = self.x_clean[images].lerp(claimed[images], stretch).clamp_(0, 1)
            distances = self.threat.distance(x, self.x_clean[images])
            fails = self.problem.criterion.margin(self.model.logits(x), images) >= -self.tolerance[images]
            kept = ~fails & (distances < self.distances[images])
            self.nearest[images[kept]], self.distances[images[kept]] = x[kept], distances[kept]
            images = images[fails]

    def _see(self, images: Tensor, x: Tensor, scores: Tensor) -> Tensor:
        """Keeps the nearer examples and estimates, and returns the gaps."""
        gaps = self.problem.criterion.gaps(scores, images).nan_to_num_(-torch.inf, torch.inf, -torch.inf)
        distances = self.threat.distance(x, self.x_clean[images])
        found = distances.masked_fill(gaps.amin(1) >= -self.tolerance[images], torch.inf)
        lowest = self.distances.scatter_reduce(0, images, found, "amin")
        rows = torch.arange(len(images), device=x.device).masked_fill_(found > lowest[images], -1)
        best = torch.zeros_like(self.state.all_images).scatter_reduce_(0, images, rows, "amax")
        nearer = (lowest < self.distances).nonzero()[:, 0]
        self.nearest[nearer], self.distances = x[best[nearer]], lowest
        # As in sieve, the gain towards any class counts for all, since the steps were aimed at only one of them.
        gain = (self.state.clean_gaps[images] - gaps).nan_to_num_(0, 0, 0).amax(1, keepdim=True).clamp_min_(0)
        estimates = distances[:, None] * (1 + gaps / gain)
        estimates = torch.where(estimates > 0, estimates, torch.inf)
        self.estimates.scatter_reduce_(0, images[:, None].expand_as(gaps), estimates, "amin")
        return gaps

    def _resized(self, images: Tensor, radii: Tensor, gap: Tensor, gain: Tensor, pace: float) -> Tensor:
        """A secant step towards the radius at which `gap` closes."""
        distances = self.distances[images]
        change = ((gap + 2 * self.tolerance[images]) / gain.clamp_min(TINY)).nan_to_num_(-1)
        if isinstance(self.threat, Sparse):  # the last pixel gains far less than the mean one
            change *= 2
        limit = MAX_RESIZE * torch.where(distances.isinf(), 1, pace)
        change = (change + OVERSHOOT * pace).clamp_(-limit, limit) + GROWTH_UNTIL_FOUND * distances.isinf()
        radii = (radii * change.exp()).clamp_max(self.threat.eps)
        if isinstance(self.threat, L0):
            return radii.minimum(distances - 1).clamp_min(1)
        return radii.minimum(distances * (1 - UNDERCUT * pace))

    def _linear_radii(self, x_clean: Tensor, gap: Tensor, gradient: Tensor) -> Tensor:
        """Where a linear model would close `gap`."""
        threat = self.threat
        gain = _linear_gain(gradient, threat.step_within(x_clean, gradient, 1, x_clean, threat.usual_eps), x_clean)
        radii = (threat.usual_eps * gap / gain).nan_to_num_(torch.inf).clamp_max_(threat.eps / 4)
        return radii.clamp_min_(1 if isinstance(threat, L0) else threat.rounding)


def _linear_gain(gradient: Tensor, x: Tensor, x_clean: Tensor) -> Tensor:
    return (x_clean - x).mul_(gradient).sum((1, 2, 3))


def distances_of(problem: Problem, nearest: Tensor) -> Tensor:
    """∞ where `nearest` is the clean image."""
    distances = problem.threat.distance(nearest, problem.x_clean)
    return distances.masked_fill_(distances == 0, torch.inf)
