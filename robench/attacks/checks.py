"""The cheap checks, made on a few images before any attack."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from robench.attacks import surrogates
from robench.attacks.descent import slope_of
from robench.attacks.findings import Finding
from robench.attacks.losses import margin
from robench.attacks.surrogates import Model
from robench.runtime.batching import Batcher, is_out_of_memory

NOISE_DRAWS = 8
USUAL_SPREAD = (0.2, 80.0)
"""From the highest logit to the lowest. Cross-entropy's gradient underflows at a lead of about 100."""

Wrapper = Callable[[Model], Model]


def unchanged(model: Model) -> Model:
    return model


@dataclass
class Traits:
    findings: set[Finding] = field(default_factory=set)
    noise: float = 0.0
    """For a random model, the deviation of a margin from one draw to the next."""
    to_logits: Wrapper = unchanged
    to_gradients: Wrapper | None = unchanged
    """None if no gradient can be had."""


def spread(scores: Tensor) -> Tensor:
    scores = scores.nan_to_num(0, 0, 0)
    return scores.amax(1) - scores.amin(1)


def agree(scores: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether the two differ by at most `tolerance` of the usual spread, float32's own rounding aside."""
    allowed = tolerance * float(spread(expected).mean())
    return scores.shape == expected.shape and torch.allclose(scores, expected, 1e-6, allowed, equal_nan=True)


@torch.no_grad()
def examine(model: Model, x: Tensor) -> Traits:
    traits = Traits()
    scores = model(x)
    logits = surrogates.unsquashed(model)(x)
    is_random = not agree(model(x), scores, 1e-5)
    if surrogates.are_probabilities(scores) or not (is_random or agree(logits, scores, 1e-5)):
        traits.findings.add(Finding.PROBABILITIES)
        traits.to_logits = surrogates.unsquashed
        is_random = is_random or not agree(surrogates.unsquashed(model)(x), logits, 1e-5)
    else:
        logits = scores
    if not USUAL_SPREAD[0] < float(spread(logits).median()) < USUAL_SPREAD[1]:
        traits.findings.add(Finding.ODD_SCALE)

    if len(surrogates.with_members(model, x[:1])[1]) > 1:
        traits.findings.add(Finding.ENSEMBLE)

    if is_random:
        traits.findings.add(Finding.RANDOM)
        margins = [margin(traits.to_logits(model)(x), logits.argmax(1)) for _ in range(NOISE_DRAWS)]
        traits.noise = float(torch.stack(margins).var(0).nanmean().sqrt())
    elif len(x) > 1 and not agree(model(x[len(x) // 2 :]), scores[len(x) // 2 :], 1e-3):
        traits.findings.add(Finding.BATCH_DEPENDENT)
    _check_gradients(traits, traits.to_logits(model), x, logits.argmax(1))
    return traits


def gradient_or_none(model: Model, x: Tensor, labels: Tensor) -> Tensor | None:
    def gradient(some: Tensor, their_labels: Tensor) -> Tensor:
        return slope_of(model, lambda scores, rows: margin(scores, their_labels))(some, their_labels)[1]

    try:
        return Batcher(len(x)).map(gradient, x, labels)
    except (RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return None


def _check_gradients(traits: Traits, model: Model, x: Tensor, labels: Tensor) -> None:
    def informative(gradient: Tensor | None) -> bool:
        return gradient is not None and float(gradient.nan_to_num(0, 0, 0).flatten(1).any(1).float().mean()) > 0.5

    own = gradient_or_none(model, x, labels)
    if own is None:
        traits.findings.add(Finding.NO_GRADIENT)
    elif not own.isfinite().all():
        traits.findings.add(Finding.BAD_GRADIENT)
    elif not informative(own):
        traits.findings.add(Finding.ZERO_GRADIENT)
    if informative(own):
        return
    for mend in (surrogates.straight_through, lambda inner: surrogates.bridged(surrogates.straight_through(inner))):
        if informative(gradient_or_none(mend(model), x, labels)):
            traits.findings.add(Finding.STRAIGHT_THROUGH)
            traits.to_gradients = mend
            return
    if own is None:
        traits.to_gradients = None
