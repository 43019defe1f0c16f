"""The checks that precede every attack: a few images, the same whatever the seed, say how the model can be attacked.

They find its logits, whether those are random or depend on the batch, and then go on to `gradient_checks.py`.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from robench.attacks.criterion import are_probabilities, margin, score_of, spread
from robench.attacks.findings import Finding
from robench.attacks.masking.diagnostics import Diagnostics, agree, or_none
from robench.attacks.masking.gradient_checks import check_gradients
from robench.attacks.masking.surrogates import Surrogate
from robench.attacks.masking.trace import ScoreFn, Trace, record
from robench.models.classifier import Access
from robench.runtime.batching import Batcher

NOISE_SAMPLES = 8
USUAL_SPREAD = (0.05, 80.0)
"""Of logits. Cross-entropy's gradient underflows at a lead of about 100."""
MIN_AGREEMENT = 0.6
"""The share of predictions on which a head must agree with the model, to count as an inner classifier."""
MAX_HEADS = 6


@torch.no_grad()
def examine(model: ScoreFn, x: Tensor, batcher: Batcher, access: Access = Access.GRADIENTS) -> Diagnostics:
    diagnostics, scores = Diagnostics(), batcher.map(model, x)
    # A trace would look inside a model that offers only its outputs. Labels have no logits to recover.
    heads = _find_heads(model, x[: batcher.size]) if access == Access.GRADIENTS else {}
    inner = _find_logits(diagnostics, scores, heads) if access > Access.LABELS else []
    logits_of = replace(diagnostics.logits, keeps_prediction=False)(model)
    _check_outputs(diagnostics, partial(batcher.map, logits_of), partial(batcher.map, model), x, scores)
    if access < Access.GRADIENTS:
        diagnostics.findings.add(Finding.NO_GRADIENT)
        return diagnostics
    if Finding.RANDOM in diagnostics.findings:
        diagnostics.logits = replace(diagnostics.logits, keeps_prediction=False)
        inner = [replace(one, keeps_prediction=False) for one in inner]
    check_gradients(diagnostics, model, x, scores.argmax(1), inner, list(heads))
    return diagnostics


def _find_heads(model: ScoreFn, x: Tensor) -> dict[int, tuple[Tensor, Tensor]]:
    """For each head that mostly decides as the model does, its logits and the model's scores in the same pass."""

    def read(trace: Trace) -> dict[int, tuple[Tensor, Tensor]]:
        scores = trace.scores.tensor.float()
        heads = enumerate(Surrogate().head_logits(trace, head, x) for head in trace.heads())
        return {index: (logits, scores) for index, logits in heads if _agreement(logits, scores) >= MIN_AGREEMENT}

    return or_none(lambda: read(record(model, x))) or {}


def _agreement(logits: Tensor, scores: Tensor) -> float:
    """Saturated scores tie, so the logits' choice need only be among the highest."""
    return float((score_of(scores, logits.argmax(1)) >= scores.amax(1)).float().mean())


def _find_logits(diagnostics: Diagnostics, scores: Tensor, heads: dict[int, tuple[Tensor, Tensor]]) -> list[Surrogate]:
    """Sets `diagnostics.logits`, and returns the other surrogates that are worth an attack."""
    own = diagnostics.logits = Surrogate(logarithm=are_probabilities(scores))
    if own.logarithm:
        diagnostics.findings.add(Finding.PROBABILITIES)
    if len(heads) > 1:
        diagnostics.findings.add(Finding.ENSEMBLE)
        return [Surrogate(tuple(heads)), *(Surrogate((index,)) for index in list(heads)[:MAX_HEADS])]
    if not heads:
        return []
    ((index, (logits, scores)),) = heads.items()
    if _same_but_for_scale(logits, scores):
        return []
    if _agreement(logits, scores) < 1:
        return [Surrogate((index,))]
    diagnostics.logits = Surrogate((index,), own.logarithm and are_probabilities(logits))
    diagnostics.findings.add(Finding.PROBABILITIES)
    keeps_order = (scores.gather(1, logits.argsort(1)).diff().nan_to_num(0) >= 0).all()
    return [] if keeps_order else [own]


def _same_but_for_scale(logits: Tensor, scores: Tensor) -> bool:
    if torch.equal(logits, scores):
        return True
    exact = (values.cpu().double() for values in (logits, scores))  # MPS has no float64
    one, other = ((values - values.mean(1, keepdim=True)).flatten() for values in exact)
    return float(one @ other / (one.norm() * other.norm())) > 1 - 1e-6


def _check_outputs(diagnostics: Diagnostics, logits_of: ScoreFn, model: ScoreFn, x: Tensor, scores: Tensor) -> None:
    logits = scores if diagnostics.logits.keeps_scores else logits_of(x)
    if not USUAL_SPREAD[0] < float(spread(logits).median()) < USUAL_SPREAD[1]:
        diagnostics.findings.add(Finding.ODD_SCALE)

    def both(images: Tensor) -> Tensor:
        """Squashed scores can hide what happens before the head, and the head cannot show what happens after."""
        return torch.cat([logits_of(images), model(images)], 1) if diagnostics.logits.heads else logits_of(images)

    whole = torch.cat([logits, scores], 1) if diagnostics.logits.heads else logits
    # Several calls, since a model that picks one of two branches repeats itself half the time.
    first, *repeats = (both(x[:2]) for _ in range(NOISE_SAMPLES))
    if not (agree(both(x), whole, 1e-4) and all(agree(repeat, first, 1e-4) for repeat in repeats)):
        diagnostics.findings.add(Finding.RANDOM)
        margins = torch.stack([margin(logits_of(x), logits.argmax(1)) for _ in range(NOISE_SAMPLES)])
        diagnostics.noise = float(margins.var(0).nanmean().sqrt())
    elif len(x) > 1 and not agree(both(x[1::2]), whole[1::2], 2e-3):
        diagnostics.findings.add(Finding.BATCH_DEPENDENT)
        alone = Batcher(1).map(logits_of, x)
        difference = (alone - logits).nan_to_num(0, 0, 0).square().mean().sqrt()
        diagnostics.batch_effect = float(difference / spread(logits).mean())
