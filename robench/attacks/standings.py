"""How close each image has come to breaking, and the races between lanes that bring it closer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from robench.attacks.descent import Loss, descend
from robench.attacks.findings import Finding
from robench.attacks.job import Job
from robench.attacks.losses import spread
from robench.attacks.threats import searchable

RIVALS = 9
FAR = 10.0
"""The most that can remain of a gap, so a round with this band takes every lane."""
NOISE_CUSHION = 2.5
"""A random model is only nearly always wrong once its mean margin is this many deviations below zero."""


@dataclass(frozen=True)
class Walk:
    sizes: Sequence[float]
    """One step length a step, in units of ε."""
    momentum: float = 0.0
    precise: bool = False
    softness: Sequence[float] = ()
    """For each of the first steps, how much the activations are softened."""
    unscored: bool = False
    """The last point is the example as it is, and only the judge will score it."""

    def softness_at(self, step: int) -> float:
        return self.softness[step] if step < len(self.softness) else 0


class Standings:
    def __init__(self, job: Job) -> None:
        self.job, self.probe, self.origin, self.goal = job, job.probe, job.origin, job.goal
        self.threat = searchable(job.threat)
        self.everyone = torch.arange(len(job.origin), device=job.origin.device)
        logits = job.clean_scores if self.probe.keeps_scores else self.probe.logits(job.origin)
        # An example must be wrong by more than rounding, or another batch size would undo it.
        self.cushion = 2e-5 * spread(logits) + NOISE_CUSHION * self.probe.traits.noise
        self.clean_gaps = self.goal.gaps(logits, self.everyone)
        self.lowest_gaps = self.clean_gaps.clone()
        self.best_margin = self.clean_gaps.amin(1)
        self.best = job.origin.clone()
        self.precise = False
        """Whether every later round must steer in float32."""
        self.broken = self.best_margin < -self.cushion

    def survivors(self) -> Tensor:
        return self.everyone[~self.broken]

    def adopt(self, other: "Standings", images: Tensor) -> None:
        """Keeps what `other`, which is of `images`, broke."""
        broken = images[other.broken]
        self.best[broken], self.broken[broken] = other.best[other.broken], True

    def _nearest(self) -> tuple[Tensor, Tensor]:
        return self.lowest_gaps.topk(min(RIVALS, self.lowest_gaps.shape[1]), largest=False)

    def gains(self) -> Tensor:
        """For each image, the most that the gap to any of its nearest rivals has shrunk."""
        gaps, columns = self._nearest()
        return (self.clean_gaps.gather(1, columns) - gaps).nan_to_num(0, 0, 0).amax(1)

    def rivals(self) -> tuple[Tensor, Tensor]:
        """Each image's nearest rivals, nearest first: what remains of the gap to each, and their columns.

        What remains is measured in the image's gain. That takes out the logits' scale and offset, and it does not
        dismiss a close rival merely because the steps so far were aimed at another.
        """
        gaps, columns = self._nearest()
        remaining = ((gaps - self.cushion[:, None]) / self.gains()[:, None].clamp_min(1e-30)).clamp_max(FAR)
        return remaining.masked_fill_(self.broken[:, None] | (gaps == torch.inf), torch.inf), columns


class Race:
    """Lanes that search side by side, each on one of `images`, and each keeping the best point that it has seen.

    A lane's value is its gap in `columns`, or without them the image's margin.
    """

    def __init__(self, standings: Standings, images: Tensor, columns: Tensor | None = None) -> None:
        self.standings, self.images, self.columns = standings, images, columns
        self.origin = standings.origin[images]
        self.lanes = torch.arange(len(images), device=images.device)
        # The spare last row takes the points that are no improvement, which saves asking the device which are.
        self._points = torch.cat([self.origin, self.origin[:1]])
        self.points = self._points[:-1]
        self.values = torch.full((len(images),), torch.inf, device=images.device)
        self.history: list[Tensor] = []
        """The lanes' values after each step."""
        self.met_flat_ground = False
        self._cushion = standings.cushion[images]

    def loss(self, scores: Tensor, rows: Tensor) -> Tensor:
        return self._own(self.standings.goal.gaps(scores, self.images[rows]), rows)

    def _own(self, gaps: Tensor, rows: Tensor) -> Tensor:
        return gaps.amin(1) if self.columns is None else gaps.gather(1, self.columns[rows, None])[:, 0]

    def rate(self, rows: Tensor, scores: Tensor) -> Tensor:
        """The lanes' values at `scores`. Also tells every other lane of these images how close it has been."""
        images = self.images[rows]
        gaps = self.standings.goal.gaps(scores, images).nan_to_num_(-torch.inf, torch.inf, -torch.inf)
        self.standings.lowest_gaps.scatter_reduce_(0, images[:, None].expand_as(gaps), gaps, "amin")
        margins = gaps.amin(1)
        return margins if self.columns is None else torch.where(margins < 0, margins, self._own(gaps, rows))

    def keep_better(self, rows: Tensor, x: Tensor, values: Tensor) -> None:
        before = self.values[rows]
        self._points.index_copy_(0, torch.where(values <= before, rows, len(self.lanes)), x)
        self.values[rows] = torch.minimum(values, before)

    def see(self, rows: Tensor, x: Tensor, scores: Tensor) -> None:
        self.keep_better(rows, x, self.rate(rows, scores))

    def unfinished(self, rows: Tensor) -> Tensor:
        """Retires every lane of an image once the unmodified model confirms that one of them broke it."""
        self.history.append(self.values.clone())
        claims = rows[self.values[rows] < -self._cushion[rows]]
        if not len(claims):
            return rows
        claims = self._best_of_each_image(claims)
        if not self.standings.probe.is_random:
            self.values[claims] = self.rate(claims, self.standings.probe.logits(self.points[claims]))
        confirmed = claims[self.values[claims] < -self._cushion[claims]]
        self._record(confirmed)
        self.standings.broken[self.images[confirmed]] = True
        return rows[~self.standings.broken[self.images[rows]]]

    def descend(self, start: Tensor, walk: Walk, loss: Loss | None = None) -> None:
        standings, probe, threat = self.standings, self.standings.probe, self.standings.threat
        if not len(self.lanes):
            return
        precise = walk.precise or standings.precise
        felt = torch.zeros_like(self.values)

        def slope(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            softness = walk.softness_at(len(self.history))
            scores, gradient = probe.slope(loss or self.loss, threat, precise=precise, softness=softness)(x, rows)
            felt.index_add_(0, rows, gradient.sum((1, 2, 3)).abs_())
            return scores, gradient

        # One draw of a random model says too little to keep a point or retire a lane.
        watcher = None if probe.is_random else self
        last = descend(
            slope,
            threat,
            self.origin,
            start,
            walk.sizes,
            momentum=walk.momentum,
            batcher=probe.batcher,
            watcher=watcher,
        )
        rows = self.lanes[~standings.broken[self.images]]
        if walk.unscored:
            self.points[rows], self.values[rows] = last[rows], -torch.inf
        elif len(rows):
            last = last[rows]
            self.see(rows, last, probe.logits(last) if precise else probe.scorer(threat)(last))
            self.unfinished(rows)
        if not felt.isfinite().all():
            standings.job.notes.findings.add(Finding.BAD_GRADIENT)
        self.met_flat_ground = bool(((felt == 0) & ~standings.broken[self.images]).any())
        self.finish()

    def finish(self) -> None:
        """Hands each standing image its best point."""
        rows = self._best_of_each_image(self.lanes[~self.standings.broken[self.images]])
        self._record(rows[self.values[rows] < self.standings.best_margin[self.images[rows]]])

    def _record(self, rows: Tensor) -> None:
        self.standings.best[self.images[rows]] = self.points[rows]
        self.standings.best_margin[self.images[rows]] = self.values[rows]

    def _best_of_each_image(self, rows: Tensor) -> Tensor:
        rows = rows[self.values[rows].argsort(stable=True)]
        images, order = self.images[rows].sort(stable=True)
        return rows[order][images.diff(prepend=images[:1] - 1) != 0]
