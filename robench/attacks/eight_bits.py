"""Examples as image files can hold them."""

import torch
from torch import Tensor

from robench.attacks import judge
from robench.attacks.descent import cosine_sizes, descend
from robench.attacks.job import Job
from robench.attacks.threats import Ball, Linf, Threat, per_image


def to_eight_bits(threat: Threat, x: Tensor, origin: Tensor) -> Tensor:
    """`x` rounded, and drawn towards the clean image until it is inside the threat model again."""
    nearest = (origin * 255).round()
    if isinstance(threat, Linf):
        slack = 1e-3
        low, high = ((origin - threat.eps) * 255 - slack).ceil(), ((origin + threat.eps) * 255 + slack).floor()
        return (x * 255).round().clamp(torch.minimum(low, nearest), torch.maximum(high, nearest)) / 255
    rounded = nearest / 255
    for share in (1 - torch.linspace(0.97, 0, 40) ** 3).tolist():
        candidate = (torch.lerp(origin, x, share) * 255).round() / 255
        rounded = torch.where(per_image(threat.contains(candidate, origin)), candidate, rounded)
    return rounded


def round_examples(job: Job, x: Tensor, hit: Tensor) -> tuple[Tensor, Tensor]:
    """The rounded examples, and the judge's `correct` for each. `hit` says which worked before rounding.

    Attacks stop as soon as an image is wrong, so examples that rounding undoes are first pushed further.
    """
    probe, threat = job.probe, job.threat
    rounded = to_eight_bits(threat, x, job.origin)
    ruling = judge.rule(probe, rounded, job.goal, set())
    lost = (ruling.hit < hit).nonzero()[:, 0]
    if len(lost) and isinstance(threat, Ball) and probe.has_gradients:
        job = job.subset(lost)
        slope = probe.slope(job.goal.margin, threat, precise=True)
        further = descend(
            slope, threat, job.origin, x[lost], cosine_sizes(30, 0.5), momentum=0.5, batcher=probe.batcher
        )
        rounded[lost] = to_eight_bits(threat, further, job.origin)
        ruling.correct[lost] = judge.rule(probe, rounded[lost], job.goal, set()).correct
    return rounded, ruling.correct
