"""Attacks that take every step on every image, so that their examples can be carried to other models and studied.

An attack that stops at its first success leaves examples that barely cross one model's boundary, and fool no other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Unpack

import torch
from torch import Tensor
from torch.nn import functional

from robench.attacks import judge
from robench.attacks.classic import Pgd
from robench.attacks.descent import Slope, descend
from robench.attacks.findings import Finding
from robench.attacks.goal import Goal
from robench.attacks.job import Attack, Job, Notes
from robench.attacks.names import ATTACKS, StepOptions, parse_attacks
from robench.attacks.probe import Probe
from robench.attacks.threats import TINY, Ball, Threat, length, per_image, searchable
from robench.errors import InputError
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

    probes: Sequence[Probe]
    threat: Threat
    origin: Tensor
    goal: Goal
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
        threat, origin = searchable(attempt.threat), attempt.origin
        start = threat.sample(origin) if self.random_start else origin
        probes = [probe for probe in attempt.probes if probe.has_gradients]
        if not probes:
            return start
        felt = torch.zeros(len(probes), len(origin), device=origin.device)
        slope = _summed(
            [self._slope(probe, threat, attempt.goal, its) for probe, its in zip(probes, felt, strict=True)]
        )
        if self.diverse:
            slope = _diversified(slope, self.steps, origin)
        if self.blurred:
            slope = _blurred(slope, origin)
        batcher = min((probe.batcher for probe in probes), key=lambda batcher: batcher.size)
        reporter = _Reporter(attempt.advance, self.steps)
        sizes = self.sizes(threat.eps)
        x = descend(slope, threat, origin, start, sizes, momentum=self.momentum, batcher=batcher, watcher=reporter)
        if not felt.isfinite().all():
            attempt.findings.add(Finding.BAD_GRADIENT)
        if (felt == 0).any():
            attempt.findings.add(Finding.ZERO_GRADIENT)
        return x

    def _slope(self, probe: Probe, threat: Ball, goal: Goal, felt: Tensor) -> Slope:
        """An image's entry in `felt` stays 0 only if it never had a gradient and was never misclassified."""
        # Cross-entropy says little where the logits are flat or saturated. The margin does not depend on their scale.
        on_margin = self.on_margin or Finding.ODD_SCALE in probe.traits.findings
        loss = goal.margin if on_margin else goal.cross_entropy
        # An average of probabilities has no gradient from its confident members, and that of their logits has.
        pooled = next((view for view in probe.traits.surrogates if len(view.heads) > 1), probe.views[0])
        own = probe.through(pooled).slope(loss, threat, precise=self.steps == 1)

        def slope(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            scores, gradient = own(x, rows)
            felt.index_add_(0, rows, gradient.sum((1, 2, 3)).abs_() + (scores.argmax(1) != goal.labels[rows]))
            return scores, gradient

        return slope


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
    threat, origin, findings = attempt.threat, attempt.origin, attempt.findings
    for probe in attempt.probes:
        findings |= probe.traits.findings
    if not threat.eps:
        return origin
    if isinstance(attack, FullStrength):
        x = attack.final_iterates(attempt)
    else:
        (probe,) = attempt.probes
        if findings & _MENDED:
            findings -= _MENDED
            findings.add(Finding.BLINDED)
        x = attack.run(Job(probe, threat, origin, attempt.goal, probe.exact(origin), Notes(findings)))
        attempt.advance(len(x))
    x = judge.admit(threat, x, origin, findings)
    if (threat.distance(x, origin) < threat.eps / 2).float().mean() > MOST_UNDERUSED:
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


def _summed(slopes: list[Slope]) -> Slope:
    """Each gradient is scaled to the same length, so no member of an ensemble drowns the others."""

    def slope(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        total = torch.zeros_like(x)
        for member in slopes:
            scores, gradient = member(x, rows)
            gradient = gradient.nan_to_num(0, 0, 0)
            total.addcdiv_(gradient, per_image(length(gradient, 1).clamp_min(TINY)))
        return scores, total

    return slope if len(slopes) > 1 else slopes[0]


def _diversified(slope: Slope, steps: int, origin: Tensor) -> Slope:
    """Every draw is made beforehand, an image and step, so that the result does not depend on the batch size."""
    chance, scale, *shift = torch.rand(4, steps, len(origin), device=origin.device)
    zoom = torch.where(chance < DIVERSE_SHARE, 1 / (1 - scale * (1 - SMALLEST_SCALE)), 1)
    across, down = ((2 * draw - 1) * (zoom - 1) for draw in shift)
    maps = torch.stack([zoom, 0 * zoom, across, 0 * zoom, zoom, down], 2).unflatten(2, (2, 3))
    taken = torch.zeros(len(origin), dtype=torch.int64, device=origin.device)

    def diverse(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        grid = functional.affine_grid(maps[taken[rows], rows], list(x.shape), align_corners=False)
        answer = _through(lambda x: functional.grid_sample(x, grid, align_corners=False).clamp(0, 1), slope, x, rows)
        taken[rows] += 1
        return answer

    return diverse


def _through(transform: Callable[[Tensor], Tensor], slope: Slope, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        moved = transform(x)
    scores, gradient = slope(moved.detach(), rows)
    return scores, torch.autograd.grad(moved, x, gradient.nan_to_num(0, 0, 0))[0]


def _blurred(slope: Slope, origin: Tensor) -> Slope:
    channels, radius = origin.shape[1], max(1, round(min(origin.shape[2:]) / SIDE_PER_BLUR_RADIUS))
    bell = torch.exp(-1.5 * torch.linspace(-1, 1, 2 * radius + 1, device=origin.device) ** 2)
    row = (bell / bell.sum()).expand(channels, 1, 1, -1)

    def blurred(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        scores, gradient = slope(x, rows)
        gradient = functional.conv2d(gradient.nan_to_num(0, 0, 0), row, padding="same", groups=channels)
        return scores, functional.conv2d(gradient, row.mT, padding="same", groups=channels)

    return blurred
