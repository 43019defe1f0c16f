"""The attacks that take every step on every image: PGD with momentum, transformed inputs or smoothed gradients."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robench.attacks.base import Problem
from robench.attacks.descent import GradFn, GradientMonitor, descend
from robench.attacks.findings import Finding
from robench.attacks.model import AttackModel
from robench.attacks.pgd import Pgd
from robench.attacks.threats import Ball, searchable
from robench.attacks.transfer import gradients
from robench.attacks.transfer.transformations import Transformation, neighbour, unchanged
from robench.runtime.batching import Batcher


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
        return attack if isinstance(attack, cls) else replace(cls(**vars(attack)), steps=min(attack.steps, cls.steps))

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
        batcher = min((model.batcher for model in models), key=lambda batcher: batcher.size)
        step = 0

        def finish_step(rows: Tensor) -> Tensor:
            nonlocal step
            step += 1
            problem.advance(1 / self.steps)
            return rows

        grad_fn = self._transferable(gradients.summed(monitors), problem, batcher, lambda: step)
        x = descend(grad_fn, threat, x_clean, start, self.sizes(threat.eps), self.momentum, batcher, finish_step)
        if any(monitor.any_not_finite for monitor in monitors):
            problem.log.findings.add(Finding.BAD_GRADIENT)
        if any(monitor.always_zero.any() for monitor in monitors):
            problem.log.findings.add(Finding.ZERO_GRADIENT)
        return x

    def _transferable(self, grad_fn: GradFn, problem: Problem, batcher: Batcher, step: Callable[[], int]) -> GradFn:
        """The gradient to follow, made of the models' own."""
        if self.diverse:
            grad_fn = gradients.diversified(grad_fn, self.steps, problem.x_clean)
        return gradients.blurred(grad_fn, problem.x_clean) if self.blurred else grad_fn

    def _grad_fn(self, model: AttackModel, threat: Ball, problem: Problem) -> GradientMonitor:
        # Cross-entropy says little where the logits are flat or saturated. The margin does not depend on their scale.
        on_margin = self.on_margin or Finding.ODD_SCALE in model.diagnostics.findings
        loss = problem.criterion.margin if on_margin else problem.criterion.cross_entropy
        # An average of probabilities has no gradient from its confident members, and that of their logits has.
        pooled = next((one for one in model.diagnostics.surrogates if len(one.heads) > 1), model.surrogates[0])
        grad_fn = model.with_surrogate(pooled).grad_fn(loss, threat, precise=self.steps == 1)
        return GradientMonitor(grad_fn, problem.x_clean, problem.criterion.labels)


@dataclass(frozen=True)
class ManyCopies(FullStrength):
    """MI-FGSM on the mean gradient of transformed copies, which fits the source less and other models more."""

    steps: int = 10
    random_start: bool = False
    momentum: float = 1.0
    copies: int = 20
    transformation: Transformation = neighbour
    with_original: bool = False
    """Counts the image itself as one more copy, which keeps the attack strong on its source."""

    @property
    def tunable(self) -> tuple[str, ...]:
        return (*super().tunable, "copies")

    def _transferable(self, grad_fn: GradFn, problem: Problem, batcher: Batcher, step: Callable[[], int]) -> GradFn:
        eps = _pixel_eps(searchable(problem.threat), problem.x_clean.shape[1:])
        transformations = ([unchanged] if self.with_original else []) + [self.transformation] * self.copies
        return gradients.averaged(grad_fn, transformations, eps, batcher, step)


@dataclass(frozen=True)
class VarianceTuning(ManyCopies):
    """VMI-FGSM (Wang and He, 2021): adds to each gradient how far the last one was from the mean of its neighbours."""

    def _transferable(self, grad_fn: GradFn, problem: Problem, batcher: Batcher, step: Callable[[], int]) -> GradFn:
        nearby, variance = super()._transferable(grad_fn, problem, batcher, step), torch.zeros_like(problem.x_clean)

        def tuned(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            scores, gradient = grad_fn(x, rows)
            gradient, last = gradient.nan_to_num(0, 0, 0), variance[rows]
            if step() + 1 < self.steps:
                variance[rows] = nearby(x, rows)[1] - gradient
            return scores, gradient + last

        return tuned


def _pixel_eps(threat: Ball, shape: torch.Size) -> float:
    """The papers size their noise by the L∞ ε. In any norm, this is the RMS per pixel of a full step."""
    return threat.eps * float(threat.direction(torch.randn(1, *shape)).square().mean().sqrt())
