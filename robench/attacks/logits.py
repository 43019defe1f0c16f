"""Recovering logits from a model that returns something else. Each view decides exactly as the model does."""

from functools import partial

import torch
from torch import Tensor

from robench.attacks.findings import Finding
from robench.attacks.intercept import Model, Wrapper, recording, unchanged
from robench.attacks.losses import spread

_SQUASHES = ("softmax", "sigmoid", "tanh", "exp")


def find_logits(model: Model, x: Tensor) -> tuple[Wrapper, set[Finding]]:
    """The view that gives `model`'s logits, and why one was needed."""
    scores, members = _with_members(model, x)
    findings = {Finding.ENSEMBLE} if len(members) > 1 else set()
    if not findings and _lies_behind(model, x, last_layer=False):
        return partial(_behind, last_layer=False), {Finding.PROBABILITIES}
    if not findings and _hides_rivals(scores):
        findings.add(Finding.HIDDEN_SCORES)
        if _lies_behind(model, x, last_layer=True):
            return partial(_behind, last_layer=True), findings
    if are_probabilities(scores):
        return _logarithm, findings | {Finding.PROBABILITIES}
    return unchanged, findings


def are_probabilities(scores: Tensor) -> bool:
    return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 0.02).all())


def pooled(model: Model) -> Model:
    """An average of softmaxes has no gradient from its confident members. This takes that of their mean logits."""

    def run(x: Tensor) -> Tensor:
        scores, members = _with_members(model, x)
        mean = torch.stack(members).mean(0)
        return scores.detach() + (mean - mean.detach())

    return run


def _logarithm(model: Model) -> Model:
    return lambda x: model(x).float().clamp_min(1e-37).log()


def _hides_rivals(scores: Tensor) -> bool:
    """Whether classes share the lowest score on most images, other than classes that are ruled out on all."""
    lowest = scores == scores.amin(1, keepdim=True)
    tied = lowest & (lowest.sum(1, keepdim=True) > 1) & ~lowest.all(0)
    return bool(tied.any(1).float().mean() > 0.5)


def _with_inner_logits(model: Model, x: Tensor, last_layer: bool) -> tuple[Tensor, Tensor | None]:
    """The scores, and what came out of the last linear layer or else went into the last squashing function."""
    scores, seen = recording(model, x, ("linear",) if last_layer else _SQUASHES, results=last_layer)
    if seen and scores.shape[1] == 2 and seen[-1].numel() == len(x):
        return scores, torch.nn.functional.pad(seen[-1].reshape(-1, 1), (1, 0))
    return scores, seen[-1] if seen and seen[-1].shape == scores.shape else None


def _lies_behind(model: Model, x: Tensor, last_layer: bool) -> bool:
    scores, logits = _with_inner_logits(model, x, last_layer)
    # Saturated scores tie, so the logits' choice need only be among the highest.
    return logits is not None and bool((scores.gather(1, logits.argmax(1, keepdim=True))[:, 0] >= scores.amax(1)).all())


def _behind(model: Model, last_layer: bool) -> Model:
    def run(x: Tensor) -> Tensor:
        scores, logits = _with_inner_logits(model, x, last_layer)
        if logits is None:
            return scores
        # Should the two ever disagree, the model's own choice is lifted just clear of the rest.
        fixed, choice = logits.detach().float(), scores.argmax(1, keepdim=True)
        behind = fixed.amax(1, keepdim=True) - fixed.gather(1, choice)
        lift = behind + (behind > 0) * 1e-3 * spread(fixed)[:, None]
        return logits.float().scatter_add(1, choice, lift)

    return run


def _with_members(model: Model, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The scores, and the logits of every softmax over classes that went into them, stacked or not."""
    scores, seen = recording(model, x, ("softmax",))
    shaped = [
        one for one in seen if one.ndim in (2, 3) and one.shape[-1] == scores.shape[1] and len(x) in one.shape[:-1]
    ]
    groups = [one.movedim(one.shape.index(len(x)), -2).reshape(-1, *scores.shape) for one in shaped]
    return scores, [member for group in groups for member in group]
