"""The model as attacks see it: checked, with surrogate gradients and EOT, sped up, and with every pass counted."""

import copy
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from robench.attacks.conversion import conversion_agrees, conversion_findings, convert, convertible, original_of
from robench.attacks.criterion import margin
from robench.attacks.descent import GradFn, Loss, make_grad_fn
from robench.attacks.findings import HIDES_GRADIENT, MISLEADING, Finding
from robench.attacks.masking.diagnostics import Diagnostics
from robench.attacks.masking.examine import examine
from robench.attacks.masking.gradient_checks import examine_again, gives_another_gradient
from robench.attacks.masking.softening import softened
from robench.attacks.masking.surrogates import Adaptive, Surrogate, with_prediction_of
from robench.attacks.masking.trace import ScoreFn, Wrapper
from robench.attacks.threats import Ball, Threat
from robench.errors import InputError, blaming
from robench.models.black_box import endpoint_in
from robench.models.classifier import Function, access_of
from robench.runtime import tuning
from robench.runtime.batching import Batcher, fitting_batch_size
from robench.runtime.device import half_precision
from robench.runtime.numerics import true_float32
from robench.runtime.workarounds import workarounds_in

EOT_SAMPLES = 6
SCORE_SAMPLES = 12
BATCH_EFFECT_ALLOWED = 0.05
"""A dependence on the batch up to this, as from dynamic quantisation, is met by running each image alone."""
HALF_ERROR_ALLOWED = 0.035
"""As a share of what one full step gains. Beyond it, 16-bit rounding would decide which candidates are pruned."""


@dataclass
class Passes:
    forward: int = 0
    backward: int = 0


class Counted(nn.Module):
    def __init__(self, model: nn.Module, passes: Passes) -> None:
        super().__init__()
        self.model, self.passes = model, passes
        self.training = False
        self._endpoint = endpoint_in(model)

    def forward(self, x: Tensor) -> Tensor:
        # A copy, since some models normalise their input in place.
        x = x.clone()
        if x.requires_grad:
            x.register_hook(self._count_backward)
        sent = self._endpoint.queries if self._endpoint else 0
        scores = self.model(x)
        # A black box may add a query of its own, to check an answer.
        self.passes.forward += self._endpoint.queries - sent if self._endpoint else len(x)
        return scores

    def _count_backward(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.passes.backward += len(gradient)


class AttackModel:
    """`model` is a working copy, and `sample` a few clean images on its device. Given `diagnostics` are reused."""

    def __init__(
        self,
        model: nn.Module,
        sample: Tensor,
        batch_size: int | None = None,
        diagnostics: Diagnostics | None = None,
    ) -> None:
        self.device = sample.device
        self.passes = Passes()
        adaptive = model if isinstance(model, Adaptive) else None
        self.unmodified = Counted(adaptive.model if adaptive else model, self.passes)
        self.access = access_of(self.unmodified)
        convert(model, self.device)
        self._is_converted = bool(convertible(self.unmodified))
        self._original = original_of(self.unmodified)
        """What the judge runs. `unmodified` runs an ONNX network's conversion, and this runs onnxruntime."""
        self.eot_samples = adaptive.eot_samples if adaptive else None
        """The user's own number, if given."""
        is_queried = endpoint_in(model) is not None
        self.prior = adaptive.surrogate if adaptive and is_queried else None
        """The user's surrogate, which a query attack runs by itself."""
        self._half_suffices: dict[Ball, bool] = {}
        self.sample = sample
        # A black box makes its own batches, and padding would cost queries.
        batch_size = sys.maxsize if is_queried else batch_size
        self.batcher = Batcher(batch_size or len(sample))
        with true_float32(self.device):
            # The checks try things that the model was not made for, and report what they find.
            with warnings.catch_warnings(action="ignore"):
                self.diagnostics = diagnostics or examine(self.unmodified, sample, self.batcher, self.access)
            self.is_random = Finding.RANDOM in self.diagnostics.findings
            if self.diagnostics.batch_effect > BATCH_EFFECT_ALLOWED:
                raise InputError(
                    "the model's scores depend on the other images in a batch, as with batch norm that has no running "
                    "statistics, so one image has no robustness of its own: --batch-size 1 evaluates each image alone"
                )
            if any(workarounds.state_matters for workarounds in workarounds_in(self.unmodified)):
                self.diagnostics.findings.add(Finding.STATEFUL)
            self.diagnostics.findings |= conversion_findings(self.unmodified)
            given = adaptive.surrogates(self.diagnostics.logits) if adaptive and not is_queried else []
            for surrogate in given:
                self._require_gradient(surrogate)
            self.has_user_gradient = bool(given)
            self.surrogates: list[Wrapper] = [*given, *self.diagnostics.surrogates]
            """Each gives a different gradient. `grad_fn` follows the first."""
            self.has_gradients = bool(self.surrogates)
            self._surrogate = self.surrogates[0] if self.surrogates else self.diagnostics.logits
            self._tunable = not given
            if not batch_size:
                self.batcher.size = fitting_batch_size(self.differentiable(self.unmodified), model, sample[:1])
            if Finding.BATCH_DEPENDENT in self.diagnostics.findings:
                self.batcher.size = 1
            # A random model would draw for the padding too, and its results would depend on the batch size.
            self.batcher.few_shapes = self.device.type != "cpu" and not (self.is_random or is_queried)

    def _padded(self, model: ScoreFn, x: Tensor) -> Tensor:
        """The padding is not counted, so that passes compare between devices."""

        def counted(batch: Tensor) -> Tensor:
            before, scores = self.passes.forward, model(batch)
            self.passes.forward = before + (self.passes.forward - before) * len(x) // len(batch)
            return scores

        return self.batcher.padded(counted, x)

    def _require_gradient(self, surrogate: Wrapper) -> None:
        x = self.sample[:2]
        with blaming("the model fails under the given --surrogate or --bpda"):
            _, gradient = self._measure(surrogate(self.unmodified), x, self.exact(x).argmax(1))
        if not gradient.any():
            raise InputError("the given --surrogate or --bpda leaves the gradient zero: something else blocks it")
        self.diagnostics.findings.add(Finding.USER_GRADIENT)

    def findings_on(self, x: Tensor) -> set[Finding]:
        """What `x` shows beyond the first checks. It is free unless the model branches, detaches or is converted."""
        diagnostics = self.diagnostics
        if not self.agrees_with_original(x):
            return {Finding.CONVERSION_DIFFERS}
        if diagnostics.findings & MISLEADING or not (diagnostics.path or diagnostics.detaches):
            return set()
        with true_float32(self.device), warnings.catch_warnings(action="ignore"):
            found = self.batcher.run(len(x), lambda rows: examine_again(self.unmodified, x[rows], diagnostics))
        return set().union(*found)

    def findings_around(self, x_clean: Tensor, threat: Threat) -> set[Finding]:
        """Also compares a conversion a full step away: attacks return no points at which it wrongly looks safe."""
        findings = self.findings_on(x_clean)
        if self._is_converted and isinstance(threat, Ball):
            with true_float32(self.device):
                labels = self.exact(x_clean).argmax(1)
                _, gradient = self._measure(partial(_connected, self.differentiable(self.unmodified)), x_clean, labels)
            if not self.agrees_with_original(threat.step(x_clean, gradient, 1, x_clean)):
                findings.add(Finding.CONVERSION_DIFFERS)
        return findings

    def agrees_with_original(self, x: Tensor) -> bool:
        if not self._is_converted:
            return True
        with true_float32(self.device):
            return all(self.batcher.run(len(x), lambda rows: conversion_agrees(self.unmodified, x[rows])))

    def further_surrogates(self, findings: set[Finding]) -> list[Wrapper]:
        """Surrogates for masking that a run has found and the first checks did not."""
        if self.diagnostics.findings & HIDES_GRADIENT:
            return []
        if findings & HIDES_GRADIENT:
            return [replace(self.diagnostics.logits, bpda=True)]
        if Finding.RECHECK_FAILED not in findings:
            return []
        # Preprocessing can be flat or steep enough to mislead, and yet be differentiable.
        own = self.diagnostics.logits
        bpda = replace(own, skips_preprocessing=True)
        with true_float32(self.device):
            labels = self.exact(self.sample).argmax(1)
            differs = gives_another_gradient(bpda(self.unmodified), own(self.unmodified), self.sample, labels)
        return [bpda] if differs else []

    @property
    def keeps_scores(self) -> bool:
        """Whether `logits` are the model's scores as they are."""
        return isinstance(self._surrogate, Surrogate) and self._surrogate.keeps_scores and not self.is_random

    def with_surrogate(self, surrogate: Wrapper) -> "AttackModel":
        """The same model, attacked through another surrogate."""
        if surrogate is self._surrogate:
            return self
        other = copy.copy(self)
        other._surrogate, other._tunable = surrogate, False
        return other

    def as_module(self, *, averaged: bool = False) -> nn.Module:
        """For attacks that are not robench's: the unmodified model, but for any gradient that the user gave.

        `averaged` is for those with no EOT of their own, which get the mean scores of the user's EOT samples.
        """
        model = self.unmodified.model
        surrogate = self._surrogate(model) if self.has_user_gradient else model
        original = original_of(model)
        once = Counted(Function(lambda x: surrogate(x) if x.requires_grad else original(x)), self.passes)
        if averaged and (samples := self.eot_samples):
            return Function(lambda x: torch.stack([once(x) for _ in range(samples)]).mean(0))
        return Function(once)

    def exact(self, x: Tensor) -> Tensor:
        """The unmodified model's own output, in true float32."""
        with torch.no_grad(), true_float32(self.device):
            return self.batcher.map(partial(self._padded, self._original), x).float()

    def logits(self, x: Tensor) -> Tensor:
        """`exact` on the scale that attacks follow; for a random model, the mean of several samples."""
        with true_float32(self.device):
            if self._is_converted and self.diagnostics.logits.heads:  # only the conversion shows its last layer
                return with_prediction_of(self.exact(x), self._scores(self.unmodified, x))
            return self._scores(self._original, x)

    def scorer(self, threat: Ball, *, precise: bool = False) -> ScoreFn:
        """A quick estimate of `logits`."""
        if precise and self._is_converted:
            return self.logits
        model = self._fastest(threat, precise)
        return lambda x: self._scores(model, x)

    def grad_fn(self, loss: Loss, threat: Ball, *, precise: bool = False, softness: float = 0) -> GradFn:
        """Gradients of `loss`, in 16 bits where that is safe unless `precise`."""
        if (error := self.diagnostics.backward_error) and not self.has_user_gradient:
            raise InputError(f"the model's backward pass fails ({error}): fix it, or give --bpda or --surrogate")
        model = self.differentiable(self._fastest(threat, precise))
        model = partial(self._padded, softened(model, softness) if softness else model)
        once = make_grad_fn(partial(_connected, model), loss)
        samples = self.eot_samples or (EOT_SAMPLES if self.is_random else 1)

        def grad_fn(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            counted = self.passes.backward
            scores, gradient = once(x, rows)
            for _ in range(samples - 1):
                gradient += once(x, rows)[1]
            # A surrogate's gradient may bypass the hook that counts.
            self.passes.backward = counted + samples * len(x)
            return scores, gradient

        return grad_fn

    def differentiable(self, model: ScoreFn) -> ScoreFn:
        return self._surrogate(model) if self.has_gradients else lambda x: model(x.detach())

    @torch.no_grad()
    def _scores(self, model: ScoreFn, x: Tensor) -> Tensor:
        run = partial(self.batcher.map, partial(self._padded, self._surrogate(model)))
        if not self.is_random:
            return run(x).float()
        return torch.stack([run(x).float() for _ in range(max(SCORE_SAMPLES, self.eot_samples or 0))]).mean(0)

    def _fastest(self, threat: Ball, precise: bool) -> ScoreFn:
        """The fastest copy of the model that is accurate enough for this threat model."""
        if not self._tunable:
            return self.unmodified
        if precise or self._half is None:
            return self._float32
        if threat not in self._half_suffices:
            self._half_suffices[threat] = self._is_accurate(self._half, threat)
        return self._half if self._half_suffices[threat] else self._float32

    def _is_accurate(self, fast: ScoreFn, threat: Ball) -> bool:
        """Measured a full step away, since rounding that is harmless on clean images need not be so there."""
        labels, margins, gradient = self._clean
        x = threat.step(self.sample, gradient, 1, self.sample)
        with true_float32(self.device):
            exact, half = (margin(self._scores(model, x), labels) for model in (self._float32, fast))
        return _rms(half - exact) <= HALF_ERROR_ALLOWED * float((margins - exact).median())

    def _measure(self, model: ScoreFn, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The margins and their gradient."""
        parts = self.batcher.run(len(x), lambda part: make_grad_fn(model, margin)(x[part], labels[part]))
        scores, gradient = (torch.cat(values) for values in zip(*parts, strict=True))
        return margin(scores, labels), gradient.nan_to_num(0, 0, 0)

    @cached_property
    def _clean(self) -> tuple[Tensor, Tensor, Tensor]:
        labels = self.exact(self.sample).argmax(1)
        return labels, *self._measure(self.differentiable(self.unmodified), self.sample, labels)

    # The fast copies are made on first use, since a model that is only scored needs none.
    @cached_property
    def _float32(self) -> Counted:
        streamlined = self._if_it_matches(lambda: tuning.streamlined(self.unmodified.model, self.device), 0.99, 1e-4)
        return streamlined or self.unmodified

    @cached_property
    def _half(self) -> Counted | None:
        dtype, model = half_precision(self.device), self._float32.model
        return self._if_it_matches(lambda: tuning.HalfPrecision(model, dtype), 0.9, 0.1) if dtype else None

    def _if_it_matches(self, build: Callable[[], nn.Module], min_agreement: float, max_error: float) -> Counted | None:
        """A faster copy, provided that its margins and gradients match the model's own."""
        if self.is_random or not self.has_gradients:
            return None
        with torch.inference_mode(False), true_float32(self.device):
            labels, own_margins, own_gradient = self._clean
            try:
                candidate = Counted(build(), self.passes)
                margins, gradient = self._measure(self.differentiable(candidate), self.sample, labels)
            except Exception:
                return None
        agreement = (gradient.sign() * own_gradient).sum() / own_gradient.abs().sum()
        close = _rms(margins - own_margins) <= max_error * _rms(own_margins)
        return candidate if close and agreement >= min_agreement else None


def _connected(model: ScoreFn, x: Tensor) -> Tensor:
    """A model may detach some batches whole. Their gradient is then zero."""
    scores = model(x)
    return scores if scores.requires_grad else scores + 0 * x.sum()


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
