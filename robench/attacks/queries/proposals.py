"""What a search tries next. Each kind of change is proposed more often the more it has lately gained."""

import random
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from robench.attacks.base import Problem
from robench.attacks.queries.patches import with_signs, with_wave
from robench.attacks.queries.prior import Prior
from robench.attacks.queries.state import Search
from robench.attacks.threats import TINY, Linf, length, per_image, searchable

FIRST_SIDE = {"linf": 0.9, "l2": 1.6}
"""Of a patch, as a share of the image's. Its area then falls as 1 / queries."""
PATCHES = ((0.5, False), (1.0, False), (2.0, False), (0.7, True))
"""Factors on that side, and whether the patch is striped."""
GRADIENT_STEPS = ((0.3, False, False), (1.0, True, False), (0.3, True, False), (0.5, False, True))
"""The size of a step, and whether the surrogate's gradient is shifted and diverse."""
WAVE_LENGTH = 0.7
MEMORY = 0.99


class Proposals:
    def __init__(self, problem: Problem) -> None:
        self.threat = searchable(problem.threat)
        # Not the global one, which the model may draw from: a resumed run must ask the same questions.
        self.generator = random.Random(torch.initial_seed())
        self.prior = None if problem.model.prior is None else Prior(problem, self.generator)
        self._kinds: list[Callable[[Search, float | Tensor], Tensor]] = [partial(self._patch, *one) for one in PATCHES]
        self._kinds += [partial(self._gradient_step, *one) for one in GRADIENT_STEPS if self.prior]
        self._gains, self._tries = [0.0] * len(self._kinds), [0.0] * len(self._kinds)
        self._chosen, self.count = 0, 0

    def transfers(self) -> Iterator[Callable[[Search], Tensor]]:
        for shifted in (False, True):
            if self.prior:
                yield partial(self.prior.transfer, shifted=shifted)

    def plain(self, search: Search, striped: bool) -> Tensor:
        """One colour, or vertical stripes, to which convolutional networks are sensitive."""
        colours = torch.randn_like(search.x_clean[:, :, :1, : None if striped else 1])
        return self.threat.direction(colours.sign_().expand_as(search.x_clean).contiguous())

    def next(self, search: Search, radius: float | Tensor) -> Tensor:
        usual = (sum(self._gains) + TINY) / (sum(self._tries) + TINY)
        means = [(gain / usual + 1) / (tries + 1) for gain, tries in zip(self._gains, self._tries, strict=True)]
        (self._chosen,) = self.generator.choices(range(len(means)), [mean**2 for mean in means])
        self.count += 1
        return self._kinds[self._chosen](search, radius)

    def reward(self, gain: float) -> None:
        """For the last proposal."""
        self._gains, self._tries = ([MEMORY * value for value in one] for one in (self._gains, self._tries))
        self._gains[self._chosen] += gain
        self._tries[self._chosen] += 1

    @property
    def scale(self) -> float:
        """How the size and the gain of a good change fall as the search goes on."""
        return float((1 + self.count / 10) ** -0.5)

    def _patch(self, factor: float, striped: bool, search: Search, radius: float | Tensor) -> Tensor:
        side = factor * FIRST_SIDE[self.threat.norm] * self.scale * self.generator.lognormvariate(0, 0.2)
        aspect, (height, width) = self.generator.lognormvariate(0, 0.55), search.x_clean.shape[2:]
        size = min(max(round(side * aspect * height), 1), height), min(max(round(side / aspect * width), 1), width)
        if isinstance(self.threat, Linf):
            return with_signs(search.direction, *size, striped)
        return self._fitted(with_wave(search.direction, *size, striped, WAVE_LENGTH * self.scale**0.8), search, radius)

    def _gradient_step(
        self, size: float, shifted: bool, diverse: bool, search: Search, radius: float | Tensor
    ) -> Tensor:
        assert self.prior
        gradient = self.prior.gradient(search, search.point(search.direction, radius), shifted, diverse)
        if isinstance(self.threat, Linf):
            gradient /= gradient.abs().mean((1, 2, 3), keepdim=True).clamp_min(TINY)
            return torch.add(search.direction, gradient, alpha=-size).clamp_(-1, 1)
        moved = torch.add(search.direction, self.threat.direction(gradient), alpha=-size * self.scale**0.5)
        return self._fitted(moved, search, radius)

    def _fitted(self, direction: Tensor, search: Search, radius: float | Tensor) -> Tensor:
        """At length 1 in L2, without the part that clipping to [0, 1] would waste."""
        direction = search.point(direction, radius).sub_(search.x_clean)
        return direction.div_(per_image(length(direction).clamp_min(TINY)))
