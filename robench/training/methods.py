"""The training methods, and the regularisers that go with any of them. Inner attacks are `descend`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import get_ema_multi_avg_fn

from robench.attacks.criterion import log_odds
from robench.attacks.descent import descend, make_grad_fn
from robench.attacks.threats import TINY, Ball
from robench.models.classifier import Classifier
from robench.models.head import penultimate_features
from robench.runtime.device import half_precision
from robench.training.recipe import Recipe
from robench.training.start import Trainable

TRADES_NOISE = 0.001
FSR_WARMUP = 0.1
"""The fraction of the run over which FSR's weight rises, unless the recipe gives T₀. The paper does not."""


def autocast(device: torch.device, recipe: Recipe) -> torch.autocast:
    torch.clear_autocast_cache()  # inside a caller's own autocast, 16-bit copies of earlier weights would live on
    dtype = half_precision(device) if recipe.precision == "auto" else None
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def divergence(clean: Tensor, adversarial: Tensor) -> Tensor:
    """KL(clean ‖ adversarial) for each image, from scores."""
    return functional.kl_div(adversarial.log_softmax(1), clean.log_softmax(1), reduction="none", log_target=True).sum(1)


def ramp(done: float, length: float) -> float:
    return min(1, done / length) if length else 1


class Method:
    """Trains on one batch at a time.

    `update` is called with the loss, the scores and the labels whenever the weights hold fresh gradients.
    """

    def __init__(
        self, model: Classifier | Trainable, recipe: Recipe, update: Callable[[Tensor, Tensor, Tensor], None]
    ) -> None:
        self.model, self.recipe, self.update = model, recipe, update
        self.done = 0.0
        """The fraction of the run that this batch completes."""
        self.delta: Tensor | None = None
        """Free training's perturbation, which passes from batch to batch."""

    def train(self, x: Tensor, y: Tensor) -> None:
        threat = self.recipe.threat
        threat = replace(threat, eps=threat.eps * ramp(self.done, self.recipe.eps_warmup))
        if self.recipe.method == "free":
            self._replay(x, y, threat)
        else:
            self._train_on(x, self.examples(x, y, threat), y)

    def examples(self, x: Tensor, y: Tensor, threat: Ball) -> Tensor:
        recipe = self.recipe
        if recipe.method == "standard":
            return x
        grad_fn = make_grad_fn(self.model, lambda scores, rows: log_odds(scores, y[rows]))
        # One context for all steps, so that the weights are cast to 16 bits once.
        with autocast(x.device, recipe):
            if recipe.method == "n-fgsm":
                # The step is centred on the noisy image, which is to say that it is not projected back.
                noisy = threat.noise(x).mul_(recipe.noise).add_(x).clamp_(0, 1)
                return descend(grad_fn, replace(threat, eps=threat.eps * recipe.step_in_eps), noisy, noisy, [1])
            self.model.eval()
            if recipe.method == "trades":
                clean = self.model(x).detach().float()
                grad_fn = make_grad_fn(self.model, lambda scores, rows: -divergence(clean[rows], scores))
                start = threat.project(torch.randn_like(x).mul_(TRADES_NOISE).add_(x), x)
            else:
                start = threat.sample(x)
            x_adv = descend(grad_fn, threat, x, start, [recipe.step_in_eps] * recipe.steps)
            self.model.train()
            return x_adv

    def _replay(self, x: Tensor, y: Tensor, threat: Ball) -> None:
        """Free training is an attack whose every gradient also updates the weights."""

        def grad_fn(here: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            with torch.enable_grad():
                here = here.detach().requires_grad_()
                scores = self._train_on(x[rows], here, y[rows])
            assert here.grad is not None
            return scores, -here.grad

        start = x if self.delta is None else threat.project(x + self.delta, x)
        self.delta = descend(grad_fn, threat, x, start, [self.recipe.step_in_eps] * self.recipe.replays) - x

    def _train_on(self, x: Tensor, examples: Tensor, y: Tensor) -> Tensor:
        gamma = self.recipe.awp if self.done > self.recipe.awp_start else 0
        self.model.zero_grad()
        with perturbed_weights(self.model, gamma, lambda: self.loss(x, examples, y)[0]):
            loss, scores = self.loss(x, examples, y)
            loss.backward()
        self.update(loss.detach(), scores, y)
        return scores

    def loss(self, x: Tensor, examples: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The loss of a batch, and the scores of its training examples."""
        recipe = self.recipe
        features, scores = self._forward(examples)
        if recipe.method == "trades":
            clean = self._forward(x)[1]
            loss = functional.cross_entropy(clean, y) + recipe.trades_beta * divergence(clean, scores).mean()
        else:
            loss = functional.cross_entropy(scores, y)
        if recipe.fsr and features is not None:
            warmup = FSR_WARMUP if recipe.fsr_warmup is None else recipe.fsr_warmup / recipe.epochs
            loss = loss + recipe.fsr * ramp(self.done, warmup) * top_eigenvalue_sum(features, recipe.fsr_top)
        return loss, scores.detach()

    def _forward(self, x: Tensor) -> tuple[Tensor | None, Tensor]:
        """The penultimate features, at least if FSR needs them, and the logits."""
        network = self.model.network
        with autocast(x.device, self.recipe):
            if isinstance(self.model, Trainable):
                scores = self.model(x)
                return penultimate_features(scores) if self.recipe.fsr else None, scores
            features = network.penultimate(self.model.prepare(x))  # type: ignore[operator]
            return features, network.head(features).float()  # type: ignore[operator]


def top_eigenvalue_sum(features: Tensor, top: int) -> Tensor:
    """FSR's penalty: the sum of the `top` largest squared singular values of the centred batch."""
    centred = features.float() - features.float().mean(0)
    gram = centred @ centred.T if len(centred) <= centred.shape[1] else centred.T @ centred
    # The solver would raise on a diverged batch, which the loss reports by itself.
    return torch.linalg.eigvalsh(gram.nan_to_num(0, 0, 0))[-top:].sum()


@contextmanager
def perturbed_weights(model: nn.Module, gamma: float, loss: Callable[[], Tensor]) -> Iterator[None]:
    """AWP: moves each matrix up the gradient of `loss` by `gamma` of its norm, then puts it back exactly."""
    if not gamma:
        yield
        return
    weights = [weight for weight in model.parameters() if weight.ndim > 1 and weight.requires_grad]
    with _restoring(list(model.buffers())):  # the trial pass must not count in batch norm's statistics
        gradients = torch.autograd.grad(loss(), weights, materialize_grads=True)
    with _restoring(weights):
        with torch.no_grad():
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.addcmul_(gradient, gamma * weight.norm() / gradient.norm().clamp_min(TINY))
        yield


@contextmanager
def _restoring(tensors: Sequence[Tensor]) -> Iterator[None]:
    before = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, value in zip(tensors, before, strict=True):
            tensor.detach().copy_(value)


def update_average(average: nn.Module, model: nn.Module, decay: float, step: int) -> None:
    """An exponential moving average whose decay starts low, so that a brief run is not mostly its first weights."""
    old, new = ([t for t in (*net.parameters(), *net.buffers()) if t.is_floating_point()] for net in (average, model))
    get_ema_multi_avg_fn(min(decay, step / (step + 9)))(old, new, step)
