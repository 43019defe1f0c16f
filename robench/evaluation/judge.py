"""The judge. No attack is trusted: every accuracy comes from here."""

import torch
from torch import Tensor

from robench.attacks.criterion import Criterion, are_probabilities
from robench.attacks.findings import Finding
from robench.attacks.model import AttackModel
from robench.attacks.threats import Linf, Threat, per_image
from robench.execution.chunk import Columns

SAMPLES = 32
"""How many times a random model is run on each image."""


def admit(threat: Threat, x: Tensor, x_clean: Tensor, findings: set[Finding]) -> Tensor:
    """`x`, with the clean image in place of every example that lies outside the threat model."""
    inside = threat.contains(x, x_clean)
    if inside.all():
        return x
    findings.add(Finding.OUTSIDE)
    return torch.where(per_image(inside), x, x_clean)


def distances(threat: Threat, x: Tensor, x_clean: Tensor) -> Columns:
    return {"distance": threat.distance(x, x_clean), "pixel_distance": Linf(0).distance(x, x_clean)}


def score(model: AttackModel, x: Tensor, criterion: Criterion, findings: set[Finding]) -> Columns:
    """What the unmodified model, in true float32, makes of `x`."""
    return score_outputs(outputs(model, x), criterion, findings)


def outputs(model: AttackModel, x: Tensor) -> Tensor:
    """Samples × images × classes."""
    return torch.stack([model.exact(x) for _ in range(SAMPLES if model.is_random else 1)])


def score_outputs(outputs: Tensor, criterion: Criterion, findings: set[Finding]) -> Columns:
    """`correct` and `success` (the criterion is met) are 0 or 1, or for a random model a share of its samples."""
    answered = ~outputs.isnan().any(2)
    if not answered.all():
        findings.add(Finding.BAD_OUTPUT)
    predicted = outputs.argmax(2)
    correct = criterion.is_defended(predicted) & answered
    success = ~correct if criterion.targets is None else criterion.is_reached(predicted) & answered
    probabilities = outputs if are_probabilities(outputs[0]) else outputs.softmax(2)
    return {
        "prediction": predicted[0],
        "correct": correct.float().mean(0),
        "success": success.float().mean(0),
        "confidence": probabilities.amax(2).nan_to_num(0).clamp(0, 1).mean(0),
    }


def harm(correct: Tensor, success: Tensor) -> Tensor:
    """Of two examples of one image, the worse for the model has more: it is correct less often, or succeeds more."""
    return success / (2 * SAMPLES) - correct


def keep_worse(kept: Columns, rows: Tensor, new: Columns, on_a_tie: Tensor | bool = False) -> Tensor:
    """Takes those results in `new`, which are of `rows`, that are worse for the model, and says which."""
    before, after = harm(kept["correct"][rows], kept["success"][rows]), harm(new["correct"], new["success"])
    worse = (after > before) | ((after == before) & on_a_tie)
    for name in kept.keys() & new.keys():
        kept[name][rows[worse]] = new[name][worse].to(kept[name].dtype)
    return worse
