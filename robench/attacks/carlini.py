"""Carlini and Wagner's L2 attack: the smallest perturbation that it can find, whatever ε is."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robench.attacks.descent import cosine_sizes
from robench.attacks.job import Attack, Job
from robench.attacks.standings import Standings
from robench.attacks.threats import L2, Threat, length, per_image
from robench.errors import InputError

OVERSHOOT = 1e-3
"""The share of the clean margin by which an example must be wrong."""


@dataclass(frozen=True)
class CarliniWagner(Attack):
    name: str = "cw-l2"
    steps: int = 100
    step_size: float | None = None
    """Adam's first rate. By default it suits a perturbation of length ε."""
    searches: int = 7

    def check(self, threat: Threat, targeted: bool) -> None:
        if not isinstance(threat, L2):
            raise InputError("cw-l2 is an L2 attack: add --norm l2, or use --attack cw for CW∞")

    def run(self, job: Job) -> Tensor:
        standings = Standings(job)
        best, images = standings.best, standings.survivors()
        if not job.probe.has_gradients or not len(images):
            return best
        shortest = torch.full_like(standings.cushion, torch.inf)
        # On a linear model, an image at distance d needs a constant of 2d².
        constant = torch.full_like(shortest, 2 * job.threat.eps**2)
        low, high = torch.zeros_like(shortest), shortest.clone()
        for _ in range(self.searches):
            succeeded = torch.zeros_like(standings.broken)
            job.probe.batcher.run(
                len(images),
                lambda part: self._minimise(standings, images[part], constant, shortest, succeeded),  # noqa: B023
            )
            low, high = torch.where(succeeded, low, constant), torch.where(succeeded, constant, high)
            constant = torch.where(
                high.isinf(), constant * 10, torch.where(low > 0, (low * high).sqrt(), constant / 10)
            )
            job.advance(1 / self.searches)
        return torch.where(per_image(shortest <= job.threat.eps), best, job.origin)

    def _minimise(
        self, standings: Standings, images: Tensor, constant: Tensor, shortest: Tensor, succeeded: Tensor
    ) -> None:
        """Adam on ‖δ‖² + constant·margin, in tanh space. The margin is a share of the clean one, so scale drops out."""
        origin, goal = standings.origin[images], standings.goal
        clean = standings.clean_gaps[images].amin(1).clamp_min(1e-30)

        def excess(scores: Tensor, rows: Tensor) -> Tensor:
            return goal.margin(scores, images) / clean + OVERSHOOT

        slope = standings.probe.slope(
            lambda scores, rows: constant[images] * excess(scores, rows).clamp_min(0), standings.threat, precise=True
        )
        # Not quite ±1, where tanh is too flat for a saturated pixel ever to move.
        latent = torch.atanh((2 * origin - 1).clamp(-0.999, 0.999))
        typical = standings.threat.eps / origin[0].numel() ** 0.5
        optimiser = torch.optim.Adam([latent])
        for rate in cosine_sizes(self.steps, self.step_size or 2 * typical):
            optimiser.param_groups[0]["lr"] = rate
            x = (latent.tanh() + 1) / 2
            scores, gradient = slope(x, images)
            distance, wrong = length(x - origin), excess(scores, images) < OVERSHOOT / 2
            better = wrong & (distance < shortest[images])
            standings.best[images] = torch.where(per_image(better), x, standings.best[images])
            shortest[images] = torch.where(better, distance, shortest[images])
            succeeded[images] |= wrong
            latent.grad = (gradient.nan_to_num(0, 0, 0) + 2 * (x - origin)) * 2 * x * (1 - x)
            optimiser.step()
