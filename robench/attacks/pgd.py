"""The PGD family: FGSM, PGD and CW∞ as papers report them, and their full-strength forms with MI, DI and TI."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from robench.attacks.base import IDLE_SHARE, Attack, Problem
from robench.attacks.descent import GradFn, GradientMonitor, descend
from robench.attacks.findings import Finding
from robench.attacks.model import AttackModel
from robench.attacks.state import AttackState, CandidateBatch, StepSchedule
from robench.attacks.threats import TINY, Ball, Threat, length, per_image, searchable
from robench.errors import InputError
from robench.results.attack_labels import PGD_STEPS

FEWEST_STEPS_TO_JUDGE = 10
OUT_OF_REACH = 0.2
"""A candidate that has stalled is only retired while more than this share of its clean margin remains."""
DIVERSE_SHARE = 0.5
SMALLEST_SCALE = 0.9
SIDE_PER_BLUR_RADIUS = 32
"""Gives the usual 15×15 kernel on 224 pixels, and 3×3 on 32."""


@dataclass(frozen=True)
class Pgd(Attack):
    name: str = "pgd"
    steps: int = PGD_STEPS
    step_size: float | None = None
    """In the threat model's own units. By default a quarter of ε, or more if so few steps would not cross the ball."""
    restarts: int = 1
    random_start: bool = True
    on_margin: bool = False
    knows_reject_class = True
    returns_failures = True

    @property
    def tunable(self) -> tuple[str, ...]:
        return () if self.name == "fgsm" else ("steps", "step_size", "restarts", "random_start")

    @property
    def nested(self) -> bool:  # type: ignore[override]
        return self.steps >= FEWEST_STEPS_TO_JUDGE

    def check(self, threat: Threat, targeted: bool) -> None:
        super().check(threat, targeted)
        if threat.norm != "l2" and self.step_size and self.step_size >= 1:
            raise InputError(f"--step-size is for pixels in [0, 1]: did you mean {self.step_size:g}/255?")

    def sizes(self, eps: float) -> list[float]:
        size = max(0.25, min(1.0, 2 / self.steps)) if self.step_size is None else self.step_size / eps
        return [size] * self.steps

    def run(self, problem: Problem) -> Tensor:
        state = AttackState(problem)
        if not problem.model.has_gradients:
            return state.best
        # One step has no later one to correct what 16 bits got wrong.
        schedule = StepSchedule(
            self.sizes(problem.threat.eps), precise=self.steps == 1, unscored=self.steps == self.restarts == 1
        )
        if sum(schedule.sizes) < IDLE_SHARE:  # a random start alone would hide that
            problem.log.findings.add(Finding.IDLE)
        for _ in range(self.restarts):
            self._restart(state, schedule)
        return state.best

    def _restart(self, state: AttackState, schedule: StepSchedule) -> None:
        findings = state.problem.log.findings
        batch = _EarlyStoppingBatch(state, schedule, 1 / self.restarts)
        start = state.threat.sample(batch.x_clean) if self.random_start else batch.x_clean
        on_margin = self.on_margin or Finding.ODD_SCALE in findings
        batch.descend(start, schedule, None if on_margin else state.criterion.cross_entropy)
        if batch.had_zero_gradient:
            findings.add(Finding.ZERO_GRADIENT)
        if len(batch.history) > self.steps >= FEWEST_STEPS_TO_JUDGE:
            late = (batch.history[self.steps * 9 // 10 - 1] >= 0) & (batch.values < 0)
            if late.sum() > max(1, 0.01 * len(late)):
                findings.add(Finding.CUT_SHORT)


class _EarlyStoppingBatch(CandidateBatch):
    """Also retires a candidate that is far from breaking, and at its recent rate would still be at the last step."""

    def __init__(self, state: AttackState, schedule: StepSchedule, share: float) -> None:
        super().__init__(state, state.survivors())
        self.steps, self.share = len(schedule.sizes), share
        self.window = max(FEWEST_STEPS_TO_JUDGE, math.ceil(3 / schedule.sizes[0]))
        self.far = OUT_OF_REACH * state.clean_gaps[self.images].amin(1)

    def unfinished(self, rows: Tensor) -> Tensor:
        rows = super().unfinished(rows)
        self.state.problem.advance(self.share / (self.steps + 1))
        if len(self.history) <= self.window:
            return rows
        rate = (self.history[-1 - self.window] - self.values) / self.window
        return rows[(self.values - rate * (self.steps - len(self.history)) <= self.far)[rows]]


@dataclass(frozen=True)
class FullStrength(Pgd):
    """Takes every step on every image. Examples that barely cross one model's boundary would fool no other."""

    steps: int = 20
    momentum: float = 0.0
    diverse: bool = False
    """Shrinks and shifts the input at random before each gradient."""
    blurred: bool = False
    """Blurs each gradient, which approximates averaging it over translations."""

    @classmethod
    def of(cls, attack: Pgd) -> "FullStrength":
        return replace(cls(**vars(attack)), steps=min(attack.steps, cls.steps))

    @property
    def tunable(self) -> tuple[str, ...]:
        return tuple(name for name in super().tunable if name != "restarts")

    def run(self, problem: Problem) -> Tensor:
        threat, x_clean = searchable(problem.threat), problem.x_clean
        start = threat.sample(x_clean) if self.random_start else x_clean
        models = [model for model in (problem.model, *problem.ensemble) if model.has_gradients]
        if not models:
            return start
        monitors = [self._grad_fn(model, threat, problem) for model in models]
        grad_fn = _summed(monitors)
        if self.diverse:
            grad_fn = _diversified(grad_fn, self.steps, x_clean)
        if self.blurred:
            grad_fn = _blurred(grad_fn, x_clean)
        batcher = min((model.batcher for model in models), key=lambda batcher: batcher.size)

        def report_step(rows: Tensor) -> Tensor:
            problem.advance(1 / self.steps)
            return rows

        x = descend(grad_fn, threat, x_clean, start, self.sizes(threat.eps), self.momentum, batcher, report_step)
        if any(monitor.any_not_finite for monitor in monitors):
            problem.log.findings.add(Finding.BAD_GRADIENT)
        if any(monitor.always_zero.any() for monitor in monitors):
            problem.log.findings.add(Finding.ZERO_GRADIENT)
        return x

    def _grad_fn(self, model: AttackModel, threat: Ball, problem: Problem) -> GradientMonitor:
        # Cross-entropy says little where the logits are flat or saturated. The margin does not depend on their scale.
        on_margin = self.on_margin or Finding.ODD_SCALE in model.diagnostics.findings
        loss = problem.criterion.margin if on_margin else problem.criterion.cross_entropy
        # An average of probabilities has no gradient from its confident members, and that of their logits has.
        pooled = next((one for one in model.diagnostics.surrogates if len(one.heads) > 1), model.surrogates[0])
        grad_fn = model.with_surrogate(pooled).grad_fn(loss, threat, precise=self.steps == 1)
        return GradientMonitor(grad_fn, problem.x_clean, problem.criterion.labels)


def _summed(grad_fns: Sequence[GradFn]) -> GradFn:
    """Each gradient is scaled to the same length, so no member of an ensemble drowns the others."""

    def grad_fn(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        total = torch.zeros_like(x)
        for member in grad_fns:
            scores, gradient = member(x, rows)
            gradient = gradient.nan_to_num(0, 0, 0)
            total.addcdiv_(gradient, per_image(length(gradient, 1).clamp_min(TINY)))
        return scores, total

    return grad_fn if len(grad_fns) > 1 else grad_fns[0]


def _diversified(grad_fn: GradFn, steps: int, x_clean: Tensor) -> GradFn:
    """All random numbers are drawn beforehand, so that the result does not depend on the batch size."""
    chance, scale, *shift = torch.rand(4, steps, len(x_clean), device=x_clean.device)
    zoom = torch.where(chance < DIVERSE_SHARE, 1 / (1 - scale * (1 - SMALLEST_SCALE)), 1)
    across, down = ((2 * share - 1) * (zoom - 1) for share in shift)
    maps = torch.stack([zoom, 0 * zoom, across, 0 * zoom, zoom, down], 2).unflatten(2, (2, 3))
    taken = torch.zeros(len(x_clean), dtype=torch.int64, device=x_clean.device)

    def diverse(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        grid = functional.affine_grid(maps[taken[rows], rows], list(x.shape), align_corners=False)
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            moved = functional.grid_sample(x, grid, align_corners=False).clamp(0, 1)
        scores, gradient = grad_fn(moved.detach(), rows)
        (gradient,) = torch.autograd.grad(moved, x, gradient.nan_to_num(0, 0, 0))
        taken[rows] += 1
        return scores, gradient

    return diverse


def _blurred(grad_fn: GradFn, x_clean: Tensor) -> GradFn:
    channels, radius = x_clean.shape[1], max(1, round(min(x_clean.shape[2:]) / SIDE_PER_BLUR_RADIUS))
    bell = torch.exp(-1.5 * torch.linspace(-1, 1, 2 * radius + 1, device=x_clean.device) ** 2)
    row = (bell / bell.sum()).expand(channels, 1, 1, -1)

    def blurred(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        scores, gradient = grad_fn(x, rows)
        gradient = functional.conv2d(gradient.nan_to_num(0, 0, 0), row, padding="same", groups=channels)
        return scores, functional.conv2d(gradient, row.mT, padding="same", groups=channels)

    return blurred
