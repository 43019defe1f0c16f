"""The attack behind `--minimal`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robench.attacks.base import Attack, Problem
from robench.attacks.threats import Threat, per_image


@dataclass(frozen=True)
class Minimal(Attack):
    name: str = "minimal"
    minimises = True

    def check(self, threat: Threat, targeted: bool) -> None:
        pass

    def run(self, problem: Problem) -> Tensor:
        """Bisects towards an image of another class."""
        images, classes = problem.neighbours()
        far = images[(classes != problem.criterion.labels[:, None]).byte().argmax(1)]
        near = problem.x_clean
        for _ in range(20):
            middle = (near + far) / 2
            fools = per_image(problem.model.exact(middle).argmax(1) != problem.criterion.labels)
            near, far = torch.where(fools, near, middle), torch.where(fools, middle, far)
        return far
