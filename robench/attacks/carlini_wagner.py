"""Carlini and Wagner's L2 attack: the smallest perturbation that it can find, whatever ε is."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from robench.attacks.base import Attack, Problem
from robench.attacks.descent import cosine_sizes
from robench.attacks.state import AttackState
from robench.attacks.threats import L2, Threat, length, per_image
from robench.errors import InputError

OVERSHOOT = 1e-3
"""The share of the clean margin by which an example must be wrong."""
ON_THE_BOUNDARY = 0.01
"""The share of it beyond which an example has overshot, and a lower constant would shorten it."""
NEAR_MISS = 1.25
"""In units of ε. An example up to this long may yet be shortened to within ε."""

# torch.optim.Adam would import the compiler, which takes a second.
_adam_step = partial(adam, fused=True, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0, amsgrad=False, maximize=False)


@dataclass(frozen=True)
class CarliniWagner(Attack):
    name: str = "cw-l2"
    steps: int = 100
    step_size: float | None = None
    """Adam's initial learning rate. By default it suits a perturbation of length ε."""
    searches: int = 7
    knows_reject_class = True
    tunable = ("steps", "step_size", "searches")

    def check(self, threat: Threat, targeted: bool) -> None:
        if not isinstance(threat, L2):
            raise InputError("cw-l2 is an L2 attack: add --norm l2, or use --attack cw for CW∞")

    def run(self, problem: Problem) -> Tensor:
        state = AttackState(problem)
        best, images = state.best, state.survivors()
        if not problem.model.has_gradients or not len(images):
            return best
        eps, shortest = problem.threat.eps, torch.full_like(state.margin_tolerance, torch.inf)
        constant = torch.full_like(shortest, _needed(eps))
        low, high = torch.zeros_like(shortest), shortest.clone()
        for _ in range(self.searches):
            succeeded = torch.zeros_like(state.broken)
            earlier = best[images], state.best_margin[images], shortest[images]
            problem.model.batcher.run(
                len(images),
                lambda part: self._minimise(state, images[part], constant, shortest, succeeded),  # noqa: B023
            )
            # The steps were taken on a faster copy of the model, which rounds differently.
            if len(refuted := _refuted(state, images, shortest[images] < earlier[2])):
                for values, before in zip((best, state.best_margin, shortest), earlier, strict=True):
                    values[images[refuted]] = before[refuted]
                succeeded[images[refuted]] = False
            low, high = torch.where(succeeded, low, constant), torch.where(succeeded, constant, high)
            depth = (-state.best_margin / state.clean_gaps.amin(1)).clamp_min(0)
            # An example that lies deep in the wrong class is further away than the boundary is.
            lower = torch.minimum(high / 2, 2 * _needed(shortest / (1 + depth)))
            constant = torch.where(high.isinf(), constant * 10, torch.where(low > 0, (low * high).sqrt(), lower))
            images = images[~(_is_settled(shortest, high, eps) & (depth < ON_THE_BOUNDARY))[images]]
            problem.advance(1 / self.searches)
        return torch.where(per_image(shortest <= eps), best, problem.x_clean)

    def _minimise(
        self, state: AttackState, images: Tensor, constant: Tensor, shortest: Tensor, succeeded: Tensor
    ) -> None:
        """Adam on ‖δ‖² + constant·margin, in tanh space. The margin is a share of the clean one, so scale drops out."""
        x_clean, criterion = state.x_clean[images], state.criterion
        clean = state.clean_gaps[images].amin(1).clamp_min(1e-30)

        def penalty(scores: Tensor, rows: Tensor) -> Tensor:
            return constant[images] * (criterion.margin(scores, images) / clean + OVERSHOOT).clamp_min(0)

        grad_fn = state.model.grad_fn(penalty, state.threat, precise=True)
        # (tanh + 1) / 2 is a sigmoid of twice the value. It starts short of 0 and 1, where a pixel could never move.
        latent = x_clean.logit(5e-4)
        typical = state.threat.eps / x_clean[0].numel() ** 0.5
        mean, square, count = torch.zeros_like(latent), torch.zeros_like(latent), latent.new_zeros(())
        for rate in cosine_sizes(self.steps, self.step_size or 2 * typical):
            x = latent.sigmoid()
            scores, gradient = grad_fn(x, images)
            delta = x - x_clean
            distance, margin = length(delta), criterion.margin(scores, images)
            wrong = margin / clean < -OVERSHOOT / 2
            better = wrong & (distance < shortest[images])
            state.best[images] = torch.where(per_image(better), x, state.best[images])
            state.best_margin[images] = torch.where(better, margin, state.best_margin[images])
            shortest[images] = torch.where(better, distance, shortest[images])
            succeeded[images] |= wrong
            gradient = delta.mul_(2).add_(gradient.nan_to_num_(0, 0, 0)).mul_(x.addcmul_(x, x, value=-1))
            _adam_step([latent], [gradient], [mean], [square], [], [count], lr=2 * rate)


def _refuted(state: AttackState, images: Tensor, claimed: Tensor) -> Tensor:
    """The places in `images` of the claimed examples that do not fool the unmodified model."""
    places = claimed.nonzero()[:, 0]
    if state.model.is_random or not len(places):
        return places[:0]
    return places[state.criterion.margin(state.model.logits(state.best[images[places]]), images[places]) >= 0]


def _needed(distance: Any) -> Any:
    """The least constant that breaks an image at this distance from a linear model's boundary."""
    return 2 * distance**2


def _is_settled(shortest: Tensor, constant: Tensor, eps: float) -> Tensor:
    """Whether `constant`, the lowest that succeeded, was near enough to the least for another search to gain nothing.

    A near miss never is, nor an image on which misleading gradients call for a far larger constant.
    """
    spare = constant / _needed(shortest)
    return ((shortest <= eps) & (spare <= 3)) | ((shortest > NEAR_MISS * eps) & (spare <= 10))
