"""The cheap checks, made on a few images before any attack."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from robench.attacks import surrogates
from robench.attacks.descent import slope_of
from robench.attacks.findings import Finding
from robench.attacks.intercept import Intercept, Model, Wrapper, unchanged
from robench.attacks.logits import find_logits
from robench.attacks.losses import margin, spread
from robench.runtime.batching import Batcher, is_out_of_memory

NOISE_DRAWS = 8
USUAL_SPREAD = (0.05, 80.0)
"""Of logits. Cross-entropy's gradient underflows at a lead of about 100."""
SATURATED_BEYOND = {"tanh": 2.0, "sigmoid": 4.0}
"""Inputs at which the slope has fallen to 7% of its peak."""
SATURATED_SHARE, LEAST_LIKENESS = 0.6, 0.8


@dataclass
class Traits:
    findings: set[Finding] = field(default_factory=set)
    noise: float = 0.0
    """For a random model, the deviation of a margin from one draw to the next."""
    to_logits: Wrapper = unchanged
    to_gradients: Wrapper | None = unchanged
    """None if no gradient can be had."""


def agree(scores: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether the two differ by at most `tolerance` of the usual spread, float32's own rounding aside."""
    allowed = tolerance * float(spread(expected).mean())
    return scores.shape == expected.shape and torch.allclose(scores, expected, 1e-6, allowed, equal_nan=True)


@torch.no_grad()
def examine(model: Model, x: Tensor) -> Traits:
    to_logits, findings = find_logits(model, x)
    traits, model = Traits(findings, to_logits=to_logits), to_logits(model)
    logits, pair = model(x), x[:2]
    if not USUAL_SPREAD[0] < float(spread(logits).median()) < USUAL_SPREAD[1]:
        traits.findings.add(Finding.ODD_SCALE)

    labels = logits.argmax(1)
    # Several draws, since a model that picks one of two branches repeats itself half the time.
    first, *repeats = (model(pair) for _ in range(NOISE_DRAWS))
    if not (agree(model(x), logits, 1e-4) and all(agree(repeat, first, 1e-4) for repeat in repeats)):
        traits.findings.add(Finding.RANDOM)
        margins = torch.stack([margin(model(x), labels) for _ in range(NOISE_DRAWS)])
        traits.noise = float(margins.var(0).nanmean().sqrt())
    elif len(x) > 1 and not agree(model(x[1::2]), logits[1::2], 2e-3):
        traits.findings.add(Finding.BATCH_DEPENDENT)
    _check_gradients(traits, model, x, labels)
    return traits


def _is_saturated(model: Model, x: Tensor, labels: Tensor, own: Tensor) -> bool:
    """Whether most such units are flat, and that matters: a gate, as in SiLU, may be flat and hide nothing."""
    counts = torch.zeros(2, device=x.device)

    def count(edge: float, call: Model, before: Tensor) -> Tensor:
        with suppress(RuntimeError):  # a program exported for one batch size runs under vmap, and cannot be counted
            counts[0] += (before.abs() > edge).sum()
            counts[1] += before.numel()
        return call(before)

    with Intercept({name: partial(count, edge) for name, edge in SATURATED_BEYOND.items()}):
        model(x[:2])
    if not counts[0] > SATURATED_SHARE * counts[1]:
        return False
    seeing = gradient_or_none(surrogates.softened(model, 0.5, SATURATED_BEYOND), x, labels)
    if seeing is None:
        return False
    return float(torch.cosine_similarity(own.flatten(1), seeing.flatten(1)).median()) < LEAST_LIKENESS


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
    elif Finding.RANDOM not in traits.findings and _is_saturated(model, x, labels, own):
        traits.findings.add(Finding.SATURATED)
    if informative(own):
        return
    for mend in (surrogates.straight_through, lambda inner: surrogates.bridged(surrogates.straight_through(inner))):
        if informative(gradient_or_none(mend(model), x, labels)):
            traits.findings.add(Finding.STRAIGHT_THROUGH)
            traits.to_gradients = mend
            return
    if own is None:
        traits.to_gradients = None
