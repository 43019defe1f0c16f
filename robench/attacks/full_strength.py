"""Attacks that take every step on every image, so that their examples can be carried to other models and studied.

An attack that stops at its first success leaves examples that barely cross one model's boundary, and fool no other.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from robench.attacks.base import Problem
from robench.attacks.descent import GradFn, GradientMonitor, descend
from robench.attacks.findings import Finding
from robench.attacks.model import AttackModel
from robench.attacks.pgd import Pgd
from robench.attacks.threats import TINY, Ball, length, per_image, searchable

DIVERSE_SHARE = 0.5
SMALLEST_SCALE = 0.9
SIDE_PER_BLUR_RADIUS = 32
"""Gives the usual 15×15 kernel on 224 pixels, and 3×3 on 32."""


@dataclass(frozen=True)
class FullStrength(Pgd):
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
