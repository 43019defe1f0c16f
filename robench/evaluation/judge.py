"""The judge. No attack is trusted: every figure comes from here."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robench.attacks.criterion import Criterion
from robench.attacks.findings import Finding
from robench.attacks.losses import are_probabilities
from robench.attacks.model import AttackModel
from robench.attacks.threats import Threat, per_image

DRAWS = 32


@dataclass
class Ruling:
    """Per image. `correct` and `hit` are 0 or 1, or for a random model the share of fresh draws."""

    correct: Tensor
    hit: Tensor
    """The goal was reached."""
    confidence: Tensor
    scores: Tensor


def rule(model: AttackModel, x: Tensor, criterion: Criterion, findings: set[Finding]) -> Ruling:
    """What the unmodified model, in true float32, makes of `x`."""
    draws = torch.stack([model.exact(x) for _ in range(DRAWS if model.is_random else 1)])
    answered = ~draws.isnan().any(2)
    if not answered.all():
        findings.add(Finding.BAD_OUTPUT)
    predicted = draws.argmax(2)
    correct = criterion.is_defended(predicted) & answered
    hit = ~correct if criterion.targets is None else criterion.is_reached(predicted) & answered
    probabilities = draws if are_probabilities(draws[0]) else draws.softmax(2)
    confidence = probabilities.amax(2).nan_to_num(0).clamp(0, 1).mean(0)
    return Ruling(correct.float().mean(0), hit.float().mean(0), confidence, draws[0])


def harm(correct: Tensor, hit: Tensor) -> Tensor:
    """Of two examples of one image, the worse for the model has more: it is right less often, or else hit more."""
    return hit / (2 * DRAWS) - correct


def admit(threat: Threat, x: Tensor, x_clean: Tensor, findings: set[Finding]) -> Tensor:
    """`x`, with the clean image in place of every example that lies outside the threat model."""
    inside = threat.contains(x, x_clean)
    if inside.all():
        return x
    findings.add(Finding.OUTSIDE)
    return torch.where(per_image(inside), x, x_clean)
