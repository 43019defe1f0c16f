"""How close each image has come to breaking, and the batches of candidates that bring it closer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from robench.attacks.base import Problem
from robench.attacks.criterion import rounding_margin
from robench.attacks.descent import GradientMonitor, Loss, descend
from robench.attacks.findings import Finding
from robench.attacks.threats import Sparse, searchable

NEAREST_CLASSES = 9
MIN_CANDIDATES_AT_ONCE = 64
MAX_RELATIVE_GAP = 10.0
"""Relative gaps are capped at this, so a round with this cutoff takes every candidate."""
NOISE_TOLERANCE = 2.5
"""A random model counts as broken once its mean margin is this many standard deviations below zero."""


@dataclass(frozen=True)
class StepSchedule:
    sizes: Sequence[float]
    """The length of each step, in units of ε."""
    momentum: float = 0.0
    precise: bool = False
    """Gradients are taken in float32, never in 16 bits."""
    softness: Sequence[float] = ()
    """For each of the first steps, how much the activations are softened."""
    unscored: bool = False
    """The last point is returned without a forward pass, since the judge will score it."""
    radii: Sequence[float] = ()
    """For each of the first steps, the wider ball that it stays in, in units of ε."""
    jitter: float = 0.0
    projected: bool = False


class AttackState:
    """Each image's best point so far, and its gaps: the label's lead over each wrong class, one per column."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.model = problem, problem.model
        self.x_clean, self.criterion = problem.x_clean, problem.criterion
        self.threat = problem.threat if isinstance(problem.threat, Sparse) else searchable(problem.threat)
        self.all_images = torch.arange(len(problem.x_clean), device=problem.x_clean.device)
        logits = problem.clean_scores if self.model.keeps_scores else self.model.logits(problem.x_clean)
        self.margin_tolerance = rounding_margin(logits) + NOISE_TOLERANCE * self.model.diagnostics.noise
        self.clean_gaps = self.criterion.gaps(logits, self.all_images)
        self.lowest_gaps = self.clean_gaps.clone()
        self.best_margin = self.clean_gaps.amin(1)
        self.best = problem.x_clean.clone()
        self.precise = False
        """Whether every later round must take its gradients in float32."""
        self.broken = self.best_margin < -self.margin_tolerance

    @property
    def candidates_at_once(self) -> int:
        """Bounds memory by a multiple of the images' own."""
        return max(2 * len(self.all_images), MIN_CANDIDATES_AT_ONCE)

    def survivors(self) -> Tensor:
        return self.all_images[~self.broken]

    def adopt(self, other: "AttackState", images: Tensor) -> None:
        """Copies the examples that `other`, a state of just `images`, has found."""
        broken = images[other.broken]
        self.best[broken], self.broken[broken] = other.best[other.broken], True

    def _nearest(self) -> tuple[Tensor, Tensor]:
        return self.lowest_gaps.topk(min(NEAREST_CLASSES, self.lowest_gaps.shape[1]), largest=False)

    def gains(self) -> Tensor:
        """For each image, the most that the gap to any of its nearest wrong classes has shrunk."""
        gaps, columns = self._nearest()
        return (self.clean_gaps.gather(1, columns) - gaps).nan_to_num(0, 0, 0).amax(1)

    def nearest_classes(self) -> tuple[Tensor, Tensor]:
        """Each image's nearest wrong classes, nearest first: the relative gap to each, and their columns.

        A relative gap is the gap divided by the image's gain. That takes out the logits' scale and offset, and does not
        prune a close class merely because the steps so far were aimed at another. It is in units of the threat
        model's roughness and breadth, so that one cutoff suits every norm.
        """
        gaps, columns = self._nearest()
        relative = (gaps - self.margin_tolerance[:, None]) / self.gains()[:, None].clamp_min(1e-30)
        relative.div_(self.threat.roughness * self.threat.breadth(self.x_clean)).clamp_max_(MAX_RELATIVE_GAP)
        return relative.masked_fill_(self.broken[:, None] | (gaps == torch.inf), torch.inf), columns


class CandidateBatch:
    """Candidates that search side by side, each on one of `images`, and each keeping the best point that it has seen.

    A candidate's value is its gap in `columns`, or without them the image's margin.
    """

    def __init__(self, state: AttackState, images: Tensor, columns: Tensor | None = None) -> None:
        self.state, self.images, self.columns = state, images, columns
        self.x_clean = state.x_clean[images]
        self.candidates = torch.arange(len(images), device=images.device)
        # The spare last row takes the points that are no improvement, which avoids a GPU synchronisation.
        self._points = torch.cat([self.x_clean, self.x_clean[:1]])
        self.points = self._points[:-1]
        self.values = torch.full((len(images),), torch.inf, device=images.device)
        self.history: list[Tensor] = []
        """The candidates' values after each step."""
        self.had_zero_gradient = False
        """Whether the last descent left an unbroken candidate that never had a gradient."""
        self._margin_tolerance = state.margin_tolerance[images]

    def loss(self, scores: Tensor, rows: Tensor) -> Tensor:
        return self._value(self.state.criterion.gaps(scores, self.images[rows]), rows)

    def _value(self, gaps: Tensor, rows: Tensor) -> Tensor:
        return gaps.amin(1) if self.columns is None else gaps.gather(1, self.columns[rows, None])[:, 0]

    def values_at(self, rows: Tensor, scores: Tensor) -> Tensor:
        """The candidates' values at `scores`. Also updates `lowest_gaps`, for every class of these images."""
        images = self.images[rows]
        gaps = self.state.criterion.gaps(scores, images).nan_to_num_(-torch.inf, torch.inf, -torch.inf)
        self.state.lowest_gaps.scatter_reduce_(0, images[:, None].expand_as(gaps), gaps, "amin")
        margins = gaps.amin(1)
        return margins if self.columns is None else torch.where(margins < 0, margins, self._value(gaps, rows))

    def keep_better(self, rows: Tensor, x: Tensor, values: Tensor) -> None:
        before = self.values[rows]
        self._points.index_copy_(0, torch.where(values <= before, rows, len(self.candidates)), x)
        self.values[rows] = torch.minimum(values, before)

    def see(self, rows: Tensor, x: Tensor, scores: Tensor) -> None:
        self.keep_better(rows, x, self.values_at(rows, scores))

    def unfinished(self, rows: Tensor) -> Tensor:
        """Retires every candidate of an image once the unmodified model confirms that one of them broke it."""
        self.history.append(self.values.clone())
        claims = rows[self.values[rows] < -self._margin_tolerance[rows]]
        if not len(claims):
            return rows
        claims = self._best_of_each_image(claims)
        if not self.state.model.is_random:
            self.values[claims] = self.values_at(claims, self.state.model.logits(self.points[claims]))
        confirmed = claims[self.values[claims] < -self._margin_tolerance[claims]]
        self._record(confirmed)
        self.state.broken[self.images[confirmed]] = True
        return rows[~self.state.broken[self.images[rows]]]

    def descend(self, start: Tensor, schedule: StepSchedule, loss: Loss | None = None) -> None:
        """Lowers the candidates' values, or else one of the criterion's losses, which takes scores and images."""
        state, model, threat = self.state, self.state.model, self.state.threat
        if not len(self.candidates):
            return
        precise = schedule.precise or state.precise
        of_rows = (lambda scores, rows: loss(scores, self.images[rows])) if loss else self.loss
        # One sample of a random model says too little to keep a point or retire a candidate.
        unfinished = None if model.is_random else self.unfinished

        def grad_fn(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            step = len(self.history)
            softness = schedule.softness[step] if step < len(schedule.softness) else 0
            scores, gradient = model.grad_fn(of_rows, threat, precise=precise, softness=softness)(x, rows)
            is_outside = 0 < step <= len(schedule.radii)
            if not model.is_random and not is_outside:
                self.see(rows, x, scores)
            return scores, gradient

        monitor = GradientMonitor(grad_fn, self.x_clean)
        steps = partial(descend, radii=schedule.radii, jitter=schedule.jitter, projected=schedule.projected)
        last = steps(monitor, threat, self.x_clean, start, schedule.sizes, schedule.momentum, model.batcher, unfinished)
        rows = self.candidates[~state.broken[self.images]]
        if schedule.unscored:
            self.points[rows], self.values[rows] = last[rows], -torch.inf
        elif len(rows):
            last = last[rows]
            self.see(rows, last, model.logits(last) if precise else model.scorer(threat)(last))
            self.unfinished(rows)
        if monitor.any_not_finite:
            state.problem.log.findings.add(Finding.BAD_GRADIENT)
        self.had_zero_gradient = bool((monitor.always_zero & ~state.broken[self.images]).any())
        self.finish()

    def finish(self) -> None:
        """Records the best point of each unbroken image in the state."""
        rows = self._best_of_each_image(self.candidates[~self.state.broken[self.images]])
        self._record(rows[self.values[rows] < self.state.best_margin[self.images[rows]]])

    def _record(self, rows: Tensor) -> None:
        self.state.best[self.images[rows]] = self.points[rows]
        self.state.best_margin[self.images[rows]] = self.values[rows]

    def _best_of_each_image(self, rows: Tensor) -> Tensor:
        rows = rows[self.values[rows].argsort(stable=True)]
        images, order = self.images[rows].sort(stable=True)
        return rows[order][images.diff(prepend=images[:1] - 1) != 0]
