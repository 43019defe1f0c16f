"""The model as attacks see it: checked, mended, sped up, and with every pass counted."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robench.attacks import checks
from robench.attacks.checks import Wrapper, unchanged
from robench.attacks.descent import Loss, Slope, slope_of
from robench.attacks.findings import Finding
from robench.attacks.losses import margin
from robench.attacks.surrogates import Model
from robench.attacks.threats import Ball, length
from robench.runtime import tuning
from robench.runtime.batching import Batcher, fitting_batch_size
from robench.runtime.device import half_precision, true_float32

GRADIENT_DRAWS = 6
SCORE_DRAWS = 12
HALF_ERROR_ALLOWED = 0.05
"""As a share of what one full step gains. Beyond it, 16-bit rounding would decide which lanes go on."""


@dataclass
class Passes:
    forward: int = 0
    backward: int = 0


class Counted(nn.Module):
    def __init__(self, model: nn.Module, passes: Passes) -> None:
        super().__init__()
        self.model, self.passes = model, passes
        self.training = False

    def forward(self, x: Tensor) -> Tensor:
        # A copy, since some models normalise their input in place.
        x = x.clone()
        if x.requires_grad:
            x.register_hook(self._count_backward)
        scores = self.model(x)
        self.passes.forward += len(x)
        return scores

    def _count_backward(self, gradient: Tensor) -> None:
        self.passes.backward += len(gradient)


class Probe:
    """`model` is a working copy, and `sample` a few clean images on its device."""

    def __init__(self, model: nn.Module, sample: Tensor, batch_size: int | None = None) -> None:
        tuning.keep_freed_memory()
        self.device = sample.device
        self.passes = Passes()
        self.unmodified = Counted(model, self.passes)
        self.batcher = Batcher(batch_size or len(sample))
        with true_float32(self.device):
            self.traits = checks.examine(self._in_batches(self.unmodified), sample)
            if not batch_size:
                self.batcher.size = fitting_batch_size(self.differentiable(self.unmodified), model, sample[:2])
            if Finding.BATCH_DEPENDENT in self.traits.findings:
                self.batcher.size = 1
            self._float32 = self._half = self.unmodified
            self._half_error, self._sample_gradient = 0.0, sample
            self._speed_up(model, sample[: self.batcher.size])

    @property
    def is_random(self) -> bool:
        return Finding.RANDOM in self.traits.findings

    @property
    def has_gradients(self) -> bool:
        return self.traits.to_gradients is not None

    def exact(self, x: Tensor) -> Tensor:
        """The unmodified model's own output, in true float32."""
        with torch.no_grad(), true_float32(self.device):
            return self.batcher.map(self.unmodified, x).float()

    def logits(self, x: Tensor) -> Tensor:
        """`exact` on the scale that attacks follow; for a random model, the mean over draws."""
        with true_float32(self.device):
            return self._scores(self.unmodified, x)

    def scorer(self, threat: Ball) -> Model:
        """A quick estimate of `logits`."""
        model = self._steering(threat, precise=False)
        return lambda x: self._scores(model, x)

    def slope(self, loss: Loss, threat: Ball, *, precise: bool = False, view: Wrapper = unchanged) -> Slope:
        """Gradients of `loss`, in 16 bits where that is safe unless `precise`."""
        once = slope_of(view(self.differentiable(self._steering(threat, precise))), loss)

        def slope(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            counted, draws = self.passes.backward, GRADIENT_DRAWS if self.is_random else 1
            scores, gradient = once(x, rows)
            for _ in range(draws - 1):
                gradient += once(x, rows)[1]
            # A bridged gradient goes round the hook that counts.
            self.passes.backward = counted + draws * len(x)
            return scores, gradient

        return slope

    def _in_batches(self, model: Model) -> Model:
        return lambda x: self.batcher.map(model, x)

    def differentiable(self, model: Model) -> Model:
        """`model` with whatever mends the checks called for."""
        if self.traits.to_gradients is None:
            return lambda x: model(x.detach())
        return self.traits.to_gradients(self.traits.to_logits(model))

    @torch.no_grad()
    def _scores(self, model: Model, x: Tensor) -> Tensor:
        draw = self._in_batches(self.traits.to_logits(model))
        if not self.is_random:
            return draw(x).float()
        return torch.stack([draw(x).float() for _ in range(SCORE_DRAWS)]).mean(0)

    def _steering(self, threat: Ball, precise: bool) -> Model:
        if precise or self._half is self._float32:
            return self._float32
        gain = (threat.direction(self._sample_gradient) * self._sample_gradient).sum((1, 2, 3)).median() * threat.eps
        return self._half if self._half_error <= HALF_ERROR_ALLOWED * gain else self._float32

    def _speed_up(self, model: nn.Module, x: Tensor) -> None:
        """Adopts each faster stand-in only if its margins and gradients match the model's own."""
        if not self.has_gradients or self.is_random:
            return
        labels = self.exact(x).argmax(1)

        def measure(candidate: Model) -> tuple[Tensor, Tensor]:
            scores, gradient = slope_of(self.differentiable(candidate), lambda z, _: margin(z, labels))(x, labels)
            return margin(scores, labels), gradient.nan_to_num(0, 0, 0)

        own_margin, own = measure(self.unmodified)

        def attempt(build: Callable[[], nn.Module], least_agreement: float) -> tuple[Counted, float] | None:
            try:
                candidate = Counted(build(), self.passes)
                its_margin, gradient = measure(candidate)
            except Exception:
                return None
            agreement = (gradient.sign() * own).sum() / length(own, 1).sum()
            error = float((its_margin - own_margin).square().mean().sqrt())
            return (candidate, error) if agreement >= least_agreement else None

        found = attempt(lambda: tuning.streamlined(model), 0.99)
        if found and found[1] <= 1e-4 * float(own_margin.mean()):
            self._float32 = self._half = found[0]
        dtype = half_precision(self.device)
        if dtype and (found := attempt(lambda: tuning.HalfPrecision(self._float32.model, dtype), 0.9)):
            self._half, self._half_error = found
            self._sample_gradient = own
