"""The step loop. Every gradient attack, and adversarial training, is this loop with another loss or schedule."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from robench.attacks.projected_step import projected_step
from robench.attacks.threats import TINY, Ball, per_image
from robench.runtime.batching import Batcher

Loss = Callable[[Tensor, Tensor], Tensor]
"""(scores, rows) to one value per row, which the attack lowers. `rows` index the loop's images, or are their labels."""

GradFn = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""(images, rows) to the scores and the gradient of a loss with respect to the images."""


def make_grad_fn(model: Callable[[Tensor], Tensor], loss: Loss) -> GradFn:
    def grad_fn(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            scores = model(x).float()
            (gradient,) = torch.autograd.grad(loss(scores, rows).sum(), x)
        return scores.detach(), gradient

    return grad_fn


class GradientMonitor:
    """A GradFn that passes on what `grad_fn` gives, and remembers dead gradients for each row of `x_clean`."""

    def __init__(self, grad_fn: GradFn, x_clean: Tensor, labels: Tensor | None = None) -> None:
        """With `labels`, a row that was ever misclassified does not count as having no gradient."""
        self._grad_fn, self._labels = grad_fn, labels
        self._totals = torch.zeros(len(x_clean), device=x_clean.device)

    def __call__(self, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        scores, gradient = self._grad_fn(x, rows)
        self._totals.index_add_(0, rows, gradient.sum((1, 2, 3)).abs_())
        if self._labels is not None:
            self._totals[rows] += scores.argmax(1) != self._labels[rows]
        return scores, gradient

    @property
    def always_zero(self) -> Tensor:
        """For each row, whether it never had a gradient."""
        return self._totals == 0

    @property
    def any_not_finite(self) -> bool:
        return not self._totals.isfinite().all()


def cosine_sizes(steps: int, first: float) -> list[float]:
    return [first * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)]


def accelerated(velocity: Tensor, rows: Tensor, gradient: Tensor, momentum: float) -> Tensor:
    """Adds `gradient`, at unit L1 norm, to those `rows` of `velocity`, and returns them."""
    weight = per_image(1 / gradient.abs().sum((1, 2, 3)).clamp_min(TINY))
    updated = velocity.index_select(0, rows).mul_(momentum).addcmul_(gradient, weight)
    velocity.index_copy_(0, rows, updated)
    return updated


@torch.no_grad()
def descend(
    grad_fn: GradFn,
    threat: Ball,
    x_clean: Tensor,
    start: Tensor,
    sizes: Sequence[float],
    momentum: float = 0.0,
    batcher: Batcher | None = None,
    unfinished: Callable[[Tensor], Tensor] | None = None,
    radii: Sequence[float] = (),
    jitter: float = 0.0,
    projected: bool = False,
) -> Tensor:
    """Takes one step of each of `sizes` (in units of ε) from `start`, and returns where each row ended.

    After each step, `unfinished` says which of the rows go on. They all step together, so that batches stay full.
    The first steps stay within `radii` (in units of ε). With `jitter`, each step weights the pixels at random, by
    factors whose logarithm has a standard deviation of `jitter` times the step's size. With `projected`, the steps
    are those of `projected_step`, not the ball's own.
    """
    x = start.clone()
    velocity = torch.zeros_like(x) if momentum else None
    active = torch.arange(len(x), device=x.device)
    batcher = batcher or Batcher(max(len(x), 1))

    def advance(ball: Ball, size: float, weights: Tensor | None, part: slice) -> None:
        rows = active[part]
        here = x.index_select(0, rows)
        _, gradient = grad_fn(here, rows)
        gradient = gradient.contiguous().nan_to_num_(0, 0, 0)
        if velocity is not None:
            gradient = accelerated(velocity, rows, gradient, momentum)
        if weights is not None:
            gradient *= weights[part]
        clean = x_clean.index_select(0, rows)
        if projected:
            moved = projected_step(ball, here, gradient, size, clean, x.new_full((len(rows),), ball.eps))
        else:
            moved = ball.step(here, gradient, size, clean)
        x.index_copy_(0, rows, moved)

    for step, size in enumerate(sizes):
        ball = replace(threat, eps=threat.eps * radii[step]) if step < len(radii) else threat
        # Drawn for all rows at once, so that they do not depend on the batch size.
        weights = x.new_empty(len(active), 1, *x.shape[2:]).normal_(0, jitter * size).exp_() if jitter else None
        batcher.run(len(active), partial(advance, ball, size, weights))
        if unfinished and not len(active := unfinished(active)):
            break
    return x
