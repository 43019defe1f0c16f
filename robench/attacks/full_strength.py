"""Attacks that take every step on every image, so that their examples can be carried to other models and studied.

An attack that stops at its first success leaves examples that barely cross one model's boundary, and fool no other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Unpack

import torch
from torch import Tensor
from torch.nn import functional

from robench.attacks.base import Attack, AttackLog, Problem
from robench.attacks.criterion import Criterion
from robench.attacks.descent import GradFn, descend
from robench.attacks.findings import Finding
from robench.attacks.model import AttackModel
from robench.attacks.names import ATTACKS, StepOptions, parse_attacks
from robench.attacks.pgd import Pgd
from robench.attacks.threats import TINY, Ball, Threat, length, per_image, searchable
from robench.errors import InputError
from robench.evaluation import judge
from robench.progress import Advance

DIVERSE_SHARE = 0.5
SMALLEST_SCALE = 0.9
SIDE_PER_BLUR_RADIUS = 32
"""Gives the usual 15×15 kernel on 224 pixels, and 3×3 on 32."""
MOST_UNDERUSED = 0.02
"""The share of examples that may use less than half of ε before the attack is no longer at full strength."""

_MENDED = {Finding.BPDA, Finding.PROBABILITIES, Finding.ODD_SCALE, Finding.ENSEMBLE}
"""Only for robench's own attacks."""


@dataclass(frozen=True)
class Attempt:
    """Images to attack, on one model or on several at once."""

    models: Sequence[AttackModel]
    threat: Threat
    x_clean: Tensor
    criterion: Criterion
    findings: set[Finding]
    advance: Advance
    """Takes how many images' worth of work was just done."""


@dataclass(frozen=True)
class FullStrength(Pgd):
    steps: int = 20
    momentum: float = 0.0
    diverse: bool = False
    """Shrinks and shifts the input at random before each gradient."""
    blurred: bool = False
    """Blurs each gradient, which stands in for averaging it over translations."""

    def final_iterates(self, attempt: Attempt) -> Tensor:
        threat, x_clean = searchable(attempt.threat), attempt.x_clean
        start = threat.sample(x_clean) if self.random_start else x_clean
        models = [model for model in attempt.models if model.has_gradients]
        if not models:
            return start
        felt = torch.zeros(len(models), len(x_clean), device=x_clean.device)
        grad_fn = _summed(
            [self._slope(model, threat, attempt.criterion, its) for model, its in zip(models, felt, strict=True)]
        )
        if self.diverse:
            grad_fn = _diversified(grad_fn, self.steps, x_clean)
        if self.blurred:
            grad_fn = _blurred(grad_fn, x_clean)
        batcher = min((model.batcher for model in models), key=lambda batcher: batcher.size)
        reporter = _Reporter(attempt.advance, self.steps)
        sizes = self.sizes(threat.eps)
        x = descend(grad_fn, threat, x_clean, start, sizes, momentum=self.momentum, batcher=batcher, watcher=reporter)
        if not felt.isfinite().all():
            attempt.findings.add(Finding.BAD_GRADIENT)
        if (felt == 0).any():
            attempt.findings.add(Finding.ZERO_GRADIENT)
        return x

    def _slope(self, model: AttackModel, threat: Ball, criterion: Criterion, felt: Tensor) -> GradFn:
        """An image's entry in `felt` stays 0 only if it never had a gradient and was never misclassified."""
        # Cross-entropy says little where the logits are flat or saturated. The margin does not depend on their scale.
        on_margin = self.on_margin or Finding.ODD_SCALE in model.diagnostics.findings
        loss = criterion.margin if on_margin else criterion.cross_entropy
        # An average of probabilities has no gradient from its confident members, and that of their logits has.
        pooled = next(
            (surrogate for surrogate in model.diagnostics.surrogates if len(surrogate.heads) > 1), model.surrogates[0]
        )
        own = model.through(pooled).grad_fn(loss, threat, precise=self.steps == 1)

        def grad_fn(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            scores, gradient = own(x, rows)
            felt.index_add_(0, rows, gradient.sum((1, 2, 3)).abs_() + (scores.argmax(1) != criterion.labels[rows]))
            return scores, gradient

        return grad_fn


FULL_STRENGTH: dict[str, Attack] = {
    attack.name: attack
    for attack in (
        FullStrength("pgd"),
        FullStrength("fgsm", steps=1, random_start=False),
        FullStrength("cw", on_margin=True),
        FullStrength("mi-fgsm", random_start=False, momentum=1.0),
        FullStrength("di-fgsm", random_start=False, diverse=True),
        FullStrength("ti-fgsm", random_start=False, blurred=True),
        FullStrength("mi-di-ti-fgsm", random_start=False, momentum=1.0, diverse=True, blurred=True),
    )
}
_TUNABLE = {name: ("steps", "step_size", "random_start") for name in FULL_STRENGTH if name != "fgsm"}


def parse_full_strength(specs: list[str], **options: Unpack[StepOptions]) -> list[Attack]:
    for name in {str(spec).partition(":")[0].strip().lower() for spec in specs} & ATTACKS.keys() - FULL_STRENGTH.keys():
        raise InputError(
            f"{name} stops at barely adversarial examples, so it is for `robench attack` only: "
            f"choose from {', '.join(FULL_STRENGTH)} or torchattacks:NAME"
        )
    return parse_attacks(specs, FULL_STRENGTH, _TUNABLE, **options)


@torch.no_grad()
def craft(attack: Attack, attempt: Attempt) -> Tensor:
    """One example an image, inside the threat model, whether or not the attack succeeded or was needed."""
    threat, x_clean, findings = attempt.threat, attempt.x_clean, attempt.findings
    for model in attempt.models:
        findings |= model.diagnostics.findings
    if not threat.eps:
        return x_clean
    if isinstance(attack, FullStrength):
        x = attack.final_iterates(attempt)
    else:
        (model,) = attempt.models
        if findings & _MENDED:
            findings -= _MENDED
            findings.add(Finding.BLINDED)
        x = attack.run(Problem(model, threat, x_clean, attempt.criterion, model.exact(x_clean), AttackLog(findings)))
        attempt.advance(len(x))
    x = judge.admit(threat, x, x_clean, findings)
    if (threat.distance(x, x_clean) < threat.eps / 2).float().mean() > MOST_UNDERUSED:
        findings.add(Finding.UNDERUSED)
    return x


@dataclass(frozen=True)
class _Reporter:
    """A watcher that retires nothing."""

    advance: Advance
    steps: int

    def see(self, rows: Tensor, x: Tensor, scores: Tensor) -> None:
        pass

    def unfinished(self, rows: Tensor) -> Tensor:
        self.advance(len(rows) / self.steps)
        return rows


def _summed(grad_fns: list[GradFn]) -> GradFn:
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
    """Every draw is made beforehand, an image and step, so that the result does not depend on the batch size."""
    chance, scale, *shift = torch.rand(4, steps, len(x_clean), device=x_clean.device)
    zoom = torch.where(chance < DIVERSE_SHARE, 1 / (1 - scale * (1 - SMALLEST_SCALE)), 1)
    across, down = ((2 * draw - 1) * (zoom - 1) for draw in shift)
    maps = torch.stack([zoom, 0 * zoom, across, 0 * zoom, zoom, down], 2).unflatten(2, (2, 3))
    taken = torch.zeros(len(x_clean), dtype=torch.int64, device=x_clean.device)

    def diverse(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        grid = functional.affine_grid(maps[taken[rows], rows], list(x.shape), align_corners=False)
        answer = _through(lambda x: functional.grid_sample(x, grid, align_corners=False).clamp(0, 1), grad_fn, x, rows)
        taken[rows] += 1
        return answer

    return diverse


def _through(transform: Callable[[Tensor], Tensor], grad_fn: GradFn, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        moved = transform(x)
    scores, gradient = grad_fn(moved.detach(), rows)
    return scores, torch.autograd.grad(moved, x, gradient.nan_to_num(0, 0, 0))[0]


def _blurred(grad_fn: GradFn, x_clean: Tensor) -> GradFn:
    channels, radius = x_clean.shape[1], max(1, round(min(x_clean.shape[2:]) / SIDE_PER_BLUR_RADIUS))
    bell = torch.exp(-1.5 * torch.linspace(-1, 1, 2 * radius + 1, device=x_clean.device) ** 2)
    row = (bell / bell.sum()).expand(channels, 1, 1, -1)

    def blurred(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        scores, gradient = grad_fn(x, rows)
        gradient = functional.conv2d(gradient.nan_to_num(0, 0, 0), row, padding="same", groups=channels)
        return scores, functional.conv2d(gradient, row.mT, padding="same", groups=channels)

    return blurred
