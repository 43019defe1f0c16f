"""The images that a search is still working on."""

from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

from robench.attacks.threats import per_image


@dataclass
class Search:
    """Every field has one row per image."""

    rows: Tensor
    """Which of the problem's images they are."""
    x_clean: Tensor
    direction: Tensor
    """The best perturbation so far, at length 1 in the threat model's norm."""
    rivals: Tensor
    """The wrong class that was nearest there."""

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, kept: Tensor) -> Self:
        return replace(self, **{field.name: getattr(self, field.name)[kept] for field in fields(self)})

    def point(self, direction: Tensor, radius: float | Tensor) -> Tensor:
        if isinstance(radius, Tensor):
            return torch.addcmul(self.x_clean, direction, per_image(radius)).clamp_(0, 1)
        return torch.add(self.x_clean, direction, alpha=radius).clamp_(0, 1)

    def accept(self, accepted: Tensor, direction: Tensor, rivals: Tensor) -> None:
        places = accepted.nonzero()[:, 0]
        self.direction[places], self.rivals[places] = direction[places], rivals[places]
