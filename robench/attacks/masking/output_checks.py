"""Checks of a model's outputs: where its logits are, and whether they are random or depend on the batch."""

import torch
from torch import Tensor

from robench.attacks.findings import Finding
from robench.attacks.losses import are_probabilities, margin, score_of, spread
from robench.attacks.masking.diagnostics import Diagnostics, agree, or_none
from robench.attacks.masking.replay import Replay
from robench.attacks.masking.surrogates import Surrogate, as_logits
from robench.attacks.masking.trace import ScoreFn, Trace, record
from robench.runtime.batching import Batcher

NOISE_SAMPLES = 8
USUAL_SPREAD = (0.05, 80.0)
"""Of logits. Cross-entropy's gradient underflows at a lead of about 100."""
MIN_AGREEMENT = 0.6
"""The share of predictions on which a head must agree with the model, to count as an inner classifier."""
MAX_HEADS = 6


def find_heads(model: ScoreFn, x: Tensor) -> dict[int, tuple[Tensor, Tensor]]:
    """For each head that mostly decides as the model does, its logits and the model's scores in the same pass."""

    def read(trace: Trace) -> dict[int, tuple[Tensor, Tensor]]:
        heads, scores = {}, trace.scores.tensor.float()
        for index, head in enumerate(trace.heads()):
            replay = Replay(trace, x)
            if trace.is_overwritten(head):
                replay.run(trace.leading_to(head.outputs, head))
            if _agreement(logits := as_logits(replay[head.outputs[0]]), scores) >= MIN_AGREEMENT:
                heads[index] = logits, scores
        return heads

    return or_none(lambda: read(record(model, x))) or {}


def _agreement(logits: Tensor, scores: Tensor) -> float:
    """Saturated scores tie, so the logits' choice need only be among the highest."""
    return float((score_of(scores, logits.argmax(1)) >= scores.amax(1)).float().mean())


def find_logits(diagnostics: Diagnostics, scores: Tensor, heads: dict[int, tuple[Tensor, Tensor]]) -> list[Surrogate]:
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
    one, other = ((values.double() - values.double().mean(1, keepdim=True)).flatten() for values in (logits, scores))
    return float(one @ other / (one.norm() * other.norm())) > 1 - 1e-6


def check_outputs(diagnostics: Diagnostics, logits_of: ScoreFn, model: ScoreFn, x: Tensor, scores: Tensor) -> None:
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
