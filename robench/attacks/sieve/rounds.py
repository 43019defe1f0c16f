"""Sieve's rounds: each gives more effort to fewer candidates (an image and one wrong class)."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from robench.attacks.descent import cosine_sizes
from robench.attacks.findings import Finding
from robench.attacks.projected_step import projected_momentum
from robench.attacks.sieve.random_search import SearchRound, search
from robench.attacks.state import MAX_RELATIVE_GAP, AttackState, CandidateBatch, StepSchedule
from robench.attacks.threats import Ball, Sparse

WARM_UP_STEPS = 4
WARM_UP_SOFTNESS = (1.5, 1.0, 0.5, 0.3)
WIDEST_RADIUS, JITTER = 4, 0.4
WIDEST_PROJECTED_RADIUS = 3
WIDENING = 1.5


@dataclass(frozen=True)
class GradientRound:
    """A round of targeted margin descent. A candidate takes part if its relative gap is at most `cutoff`."""

    steps: int
    cutoff: float
    restarts: int = 0
    """Random starts per candidate. With none, it goes on from its best point."""
    soft_steps: int = 0
    """How many of the first steps use softened activations."""
    precise: bool = False
    softness: tuple[float, float] = (0.5, 0.1)
    """At the first and the last of the soft steps."""
    projected: bool = False
    """In a sparse ball, it takes projected steps. They get much further on deep networks, but start more slowly."""
    untargeted: bool = False
    """It lowers the cross-entropy, with one candidate per image."""

    def schedule(self, threat: Ball, x_clean: Tensor) -> StepSchedule:
        softness = np.geomspace(*self.softness, self.soft_steps).tolist()
        if not isinstance(threat, Sparse):
            sizes = cosine_sizes(self.steps, 2.0 if self.restarts else threat.reach)
            return StepSchedule(sizes, threat.momentum, self.precise, softness)
        if self.projected:
            radii = np.geomspace(WIDEST_PROJECTED_RADIUS, 1, int(0.6 * self.steps), endpoint=False).tolist()
            sizes, momentum = cosine_sizes(self.steps, 1), projected_momentum(threat)
            return StepSchedule(sizes, momentum, self.precise, softness, radii=radii, projected=True)
        # The first step reaches a vertex. Among many pixels, the others must be short and average many gradients.
        breadth = threat.breadth(x_clean)
        sizes, momentum = [1, *cosine_sizes(self.steps, 1 / breadth)[1:]], 1 - (1 - threat.momentum) / breadth
        # A pixel that is in use looks better than one that is not. So more are tried than will fit, as in L1 APGD.
        radii = np.geomspace(WIDEST_RADIUS * breadth, 1, (self.steps - 2) // 2, endpoint=False).tolist()
        return StepSchedule(sizes, momentum, self.precise, softness, radii=radii, jitter=JITTER if self.restarts else 0)


EXTENSION = GradientRound(steps=60, cutoff=0, precise=True)
SPARSE_EXTENSION = replace(EXTENSION, steps=80, soft_steps=48, softness=(0.3, 0.05), projected=True)
MAX_EXTENSIONS = 4


class Rounds:
    def __init__(self, state: AttackState) -> None:
        self.state = state
        self._points: dict[tuple[int, int], Tensor] = {}
        self._values: dict[tuple[int, int], float] = {}
        self._late_gain = torch.zeros_like(state.clean_gaps)

    def warm_up(self) -> None:
        """A few untargeted steps, which break most of what will break and rank the wrong classes of the rest."""
        state = self.state
        schedules = [StepSchedule(cosine_sizes(WARM_UP_STEPS, state.threat.reach), state.threat.momentum)]
        if isinstance(state.threat, Sparse):
            # Training in L∞ can flatten the gradient at every pixel, though a whole one has a large effect.
            schedules.append(replace(schedules[0], softness=WARM_UP_SOFTNESS))
        for schedule in schedules:
            batch = CandidateBatch(state, state.survivors())
            batch.descend(batch.x_clean, schedule, partial(state.criterion.cross_entropy, standardised=True))

    def run(self, round_: GradientRound | SearchRound) -> None:
        """The cutoff is a guess about the model, so it widens for as long as candidates near it still break."""
        state = self.state
        relative_gaps, columns = state.nearest_classes()
        if isinstance(round_, SearchRound) or round_.untargeted:
            relative_gaps = relative_gaps[:, :1]
        done, cutoff = -torch.inf, round_.cutoff
        while True:
            images, ranks = ((relative_gaps > done) & (relative_gaps <= cutoff)).nonzero().unbind(1)
            self.run_on(round_, images, columns[images, ranks])
            gaps_of_broken = relative_gaps[images[state.broken[images]], 0]
            wanted = WIDENING * float(gaps_of_broken.max()) if len(gaps_of_broken) else 0
            entered = images[ranks == 0]
            if state.broken[entered].sum() > max(1, len(entered) / 3):
                # So many that the earlier rounds must have misjudged this model.
                wanted = 2 * WIDENING * cutoff
            if wanted <= cutoff or cutoff >= MAX_RELATIVE_GAP:
                return
            done, cutoff = cutoff, max(wanted, 1.2 * cutoff)

    def run_and_broke(self, round_: GradientRound | SearchRound, share: float) -> bool:
        """Runs the round, and says whether it broke more than `share` of the survivors."""
        before = len(self.state.survivors())
        self.run(round_)
        return before - len(self.state.survivors()) > max(1, share * before)

    def extend(self) -> None:
        """More steps for the candidates that would break if they gained as much again as in their last round."""
        state = self.state
        for _ in range(MAX_EXTENSIONS):
            images, columns = ((self._late_gain > state.lowest_gaps.abs()) & ~state.broken[:, None]).nonzero().unbind(1)
            if not len(images):
                return
            self.run_on(SPARSE_EXTENSION if isinstance(state.threat, Sparse) else EXTENSION, images, columns)
            if state.broken[images].any():
                state.problem.log.findings.add(Finding.STILL_GAINING)

    def run_on(self, round_: GradientRound | SearchRound, images: Tensor, columns: Tensor) -> None:
        state = self.state
        if isinstance(round_, GradientRound) and round_.restarts:
            images, columns = images.repeat(round_.restarts), columns.repeat(round_.restarts)
        most = state.candidates_at_once
        for some_images, some_columns in zip(images.split(most), columns.split(most), strict=True):
            unbroken = ~state.broken[some_images]
            if not unbroken.any():
                continue
            if isinstance(round_, GradientRound):
                self._descend(round_, some_images[unbroken], some_columns[unbroken])
            else:
                search(CandidateBatch(state, some_images[unbroken]), round_)

    def _descend(self, round_: GradientRound, images: Tensor, columns: Tensor) -> None:
        state, threat = self.state, self.state.threat
        batch = CandidateBatch(state, images, None if round_.untargeted else columns)
        candidates = list(zip(images.tolist(), columns.tolist(), strict=True))
        before = state.lowest_gaps[images, columns]
        if round_.restarts:
            start = threat.sample(batch.x_clean)
        else:
            start = torch.stack([self._points.get(candidate, state.best[candidate[0]]) for candidate in candidates])
        loss = state.criterion.cross_entropy if round_.untargeted else None
        batch.descend(start, round_.schedule(threat, batch.x_clean), loss)
        # Compared by value, not by `lowest_gaps`, where one lucky 16-bit score would block better points.
        for candidate, point, value in zip(candidates, batch.points, batch.values.tolist(), strict=True):
            if not round_.restarts or value <= self._values.get(candidate, value):
                self._points[candidate], self._values[candidate] = point, value
        if round_.steps >= 10:
            gain = before - state.lowest_gaps[images, columns]
            if isinstance(threat, Sparse):  # where a deep network goes on yielding for much longer
                gain = 2 * gain + self._late_gain[images, columns] / 4
            self._late_gain[images, columns] = gain
