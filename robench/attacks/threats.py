"""Threat models: the set of images that an attacker may make of a clean one, and how to move inside it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from robench.errors import InputError, unknown_name
from robench.models.dct import BLOCK, block_dct, inverse_block_dct, require_whole_blocks
from robench.quantities import listed, parse_number
from robench.results.attack import threat_key

TINY = 1e-30
COEFFICIENT_RANGE = 2048 / 255

Radius = float | Tensor
"""One for all images, or one for each."""


def per_image(values: Tensor) -> Tensor:
    """One value per image, shaped to broadcast over its pixels."""
    return values.view(-1, 1, 1, 1)


def length(delta: Tensor, order: float = 2) -> Tensor:
    return torch.linalg.vector_norm(delta.flatten(1), order, dim=1)


def _clamp(delta: Tensor, radius: Radius) -> Tensor:
    if isinstance(radius, Tensor):
        return delta.clamp_(per_image(-radius), per_image(radius))
    return delta.clamp_(-radius, radius)


@dataclass(frozen=True)
class Threat(ABC):
    eps: float
    norm: ClassVar[str]
    usual_eps: ClassVar[float] = 8 / 255
    rounding: ClassVar[float] = 1e-7
    """What float32 pixels may add to a distance."""

    @property
    def key(self) -> str:
        """All that gates, baselines and the leaderboard know of it. Results compare only if their keys are equal."""
        return threat_key(self.norm, self.eps)

    def check(self, shape: tuple[int, ...]) -> None:  # noqa: B027
        """Refuses images of a C×H×W that it is not defined for."""

    @abstractmethod
    def distance(self, x: Tensor, x_clean: Tensor) -> Tensor: ...

    def diameter(self, x: Tensor) -> float:
        """The distance from a black image to a white one, of the size of those in `x`."""
        white = torch.ones_like(x[:1])
        return float(self.distance(white, 0 * white))

    def contains(self, x: Tensor, x_clean: Tensor) -> Tensor:
        pixels = x.flatten(1)
        near = self.distance(x, x_clean) <= self.eps * (1 + 1e-5) + self.rounding
        return near & (pixels.amin(1) >= 0) & (pixels.amax(1) <= 1)


class Ball(Threat):
    """A threat model that robench's own attacks can search."""

    reach: ClassVar[float] = 1.0
    """The step, in units of ε, that takes a search most of the way to a new optimum."""
    momentum: ClassVar[float] = 0.5
    """What suits a long search."""
    roughness: ClassVar[float] = 1.0
    """How much further a short search falls behind a long one than it does in L∞."""

    @abstractmethod
    def direction(self, gradient: Tensor) -> Tensor:
        """The step of length 1 that gains most along `gradient`."""

    @abstractmethod
    def project_within(self, x: Tensor, x_clean: Tensor, radius: Radius) -> Tensor:
        """An image near `x` that is within `radius` of `x_clean`. May overwrite `x`."""

    def project(self, x: Tensor, x_clean: Tensor) -> Tensor:
        return self.project_within(x, x_clean, self.eps)

    def breadth(self, x_clean: Tensor) -> float:
        """How much harder images of this size are to search than those of 32×32 pixels."""
        return 1.0

    def noise(self, x_clean: Tensor) -> Tensor:
        """A random offset of length at most ε."""
        return self.direction(torch.randn_like(x_clean)).mul_(self.eps)

    def sample(self, x_clean: Tensor) -> Tensor:
        return self.project(self.noise(x_clean).add_(x_clean), x_clean)

    def step(self, x: Tensor, gradient: Tensor, size: float, x_clean: Tensor) -> Tensor:
        """Moves `size`·ε against the gradient and stays inside."""
        return self.project(torch.add(x, self.direction(gradient), alpha=-size * self.eps), x_clean)

    def step_within(self, x: Tensor, gradient: Tensor, size: float, x_clean: Tensor, radius: Radius) -> Tensor:
        """A step with `radius` in place of ε. `x` may lie beyond it."""
        stride = per_image(size * radius) if isinstance(radius, Tensor) else size * radius
        return self.project_within(x - self.direction(gradient) * stride, x_clean, radius)


class Linf(Ball):
    norm = "linf"

    def distance(self, x: Tensor, x_clean: Tensor) -> Tensor:
        return (x - x_clean).abs_().flatten(1).amax(1)

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project_within(self, x: Tensor, x_clean: Tensor, radius: Radius) -> Tensor:
        return _clamp(x.sub_(x_clean), radius).add_(x_clean).clamp_(0, 1)

    def noise(self, x_clean: Tensor) -> Tensor:
        return torch.empty_like(x_clean).uniform_(-self.eps, self.eps)


class L2(Ball):
    norm = "l2"
    usual_eps = 0.5
    reach = 2.0
    rounding = 2e-6

    def distance(self, x: Tensor, x_clean: Tensor) -> Tensor:
        return length(x - x_clean)

    def direction(self, gradient: Tensor) -> Tensor:
        # Scaled first, or the squares of a tiny gradient underflow.
        gradient = gradient / per_image(gradient.abs().flatten(1).amax(1).clamp_min(TINY))
        return gradient.div_(per_image(length(gradient).clamp_min(TINY)))

    def project_within(self, x: Tensor, x_clean: Tensor, radius: Radius) -> Tensor:
        """Clipping to [0, 1] frees some of the budget, which goes to the pixels that are not clipped."""
        delta = x.sub_(x_clean)
        scale = (radius / length(delta).clamp_min(TINY)).clamp_max(1)
        for _ in range(2):
            wanted = torch.addcmul(x_clean, delta, per_image(scale))
            clipped = wanted.clamp(0, 1)
            free = length(delta * (wanted - clipped).sign_().abs_().neg_().add_(1))
            spare = (radius**2 - length(clipped.sub_(x_clean)) ** 2).clamp_min(0)
            scale = (scale**2 + spare / (free**2).clamp_min(TINY)).sqrt().clamp_max(1)
        return torch.addcmul(x_clean, delta, per_image(scale)).clamp_(0, 1)


class Dct(Ball):
    """Every coefficient of the 8×8 block DCT moves by at most ε of its range, 2048 on the 0–255 scale."""

    norm = "dct"
    usual_eps = 0.003

    def check(self, shape: tuple[int, ...]) -> None:
        require_whole_blocks(*shape[1:])

    def distance(self, x: Tensor, x_clean: Tensor) -> Tensor:
        return block_dct(x - x_clean).abs_().flatten(1).amax(1) / COEFFICIENT_RANGE

    def direction(self, gradient: Tensor) -> Tensor:
        return inverse_block_dct(block_dct(gradient).sign_()).mul_(COEFFICIENT_RANGE)

    def step(self, x: Tensor, gradient: Tensor, size: float, x_clean: Tensor) -> Tensor:
        """A pixel that is already black or white must not pull the coefficients towards where it cannot go."""
        blocked = ((x < 2e-3) & (gradient > 0)) | ((x > 1 - 2e-3) & (gradient < 0))
        return super().step(x, gradient.masked_fill(blocked, 0), size, x_clean)

    def project_within(self, x: Tensor, x_clean: Tensor, radius: Radius) -> Tensor:
        """Clipping pixels moves coefficients, so the two limits take turns, and what still sticks out is shrunk."""
        limit = radius * COEFFICIENT_RANGE
        coefficients = block_dct(x - x_clean)
        for _ in range(3):
            x = inverse_block_dct(_clamp(coefficients, limit)).add_(x_clean).clamp_(0, 1)
            coefficients = block_dct(x - x_clean)
        largest = coefficients.unflatten(1, (BLOCK**2, -1)).abs().amax(1)
        scale = ((per_image(limit) if isinstance(limit, Tensor) else limit) / largest.clamp_min(TINY)).clamp_max(1)
        scale = scale.repeat_interleave(BLOCK, 2).repeat_interleave(BLOCK, 3)
        return torch.lerp(x_clean, x, scale).clamp_(0, 1).contiguous()

    def noise(self, x_clean: Tensor) -> Tensor:
        limit = self.eps * COEFFICIENT_RANGE
        return inverse_block_dct(block_dct(x_clean).uniform_(-limit, limit))


class Sparse(Ball):
    """A ball whose best points change few pixels. Its own step heads for one of them: see also `projected_step`."""

    @abstractmethod
    def vertex(self, gradient: Tensor, x_clean: Tensor, radius: Radius) -> Tensor:
        """The image within `radius` at which a linear loss with this gradient is lowest."""

    def direction(self, gradient: Tensor) -> Tensor:
        corner = (gradient > 0).to(gradient.dtype)
        return corner - self.vertex(gradient, corner, 1)

    def breadth(self, x_clean: Tensor) -> float:
        """There are more pixels to choose from. The exponent is measured."""
        return max(x_clean.shape[2] * x_clean.shape[3] / 32**2, 1) ** 0.25

    def noise(self, x_clean: Tensor) -> Tensor:
        return self.sample(x_clean).sub_(x_clean)

    def sample(self, x_clean: Tensor) -> Tensor:
        return self.vertex(torch.randn_like(x_clean), x_clean, self.eps)

    def step(self, x: Tensor, gradient: Tensor, size: float, x_clean: Tensor) -> Tensor:
        return self.step_within(x, gradient, size, x_clean, self.eps)


def _corner(gradient: Tensor, x_clean: Tensor) -> Tensor:
    """Every value moved against its gradient, to 0 or 1."""
    return (x_clean - gradient.sign()).clamp_(0, 1)


def _column(radius: Radius) -> Radius:
    return radius[:, None] if isinstance(radius, Tensor) else radius


def _widest(radius: Radius) -> float:
    return float(radius.max()) if isinstance(radius, Tensor) else radius


class L1(Sparse):
    norm = "l1"
    usual_eps = 12.0
    rounding = 1e-4
    momentum = 0.7
    roughness = 3.0

    def distance(self, x: Tensor, x_clean: Tensor) -> Tensor:
        return length(x - x_clean, 1)

    def project_within(self, x: Tensor, x_clean: Tensor, radius: Radius) -> Tensor:
        """The nearest image in [0, 1] that is within `radius`. All changes shrink by one amount, found by bisection."""
        delta = x - x_clean
        size, room = delta.abs(), torch.where(delta > 0, 1 - x_clean, x_clean)
        high = size.flatten(1).amax(1) * (length(size.minimum(room), 1) > radius)
        low = torch.zeros_like(high)
        for _ in range(24):
            middle = (low + high) / 2
            fits = length((size - per_image(middle)).clamp_min_(0).minimum(room), 1) <= radius
            low, high = torch.where(fits, low, middle), torch.where(fits, middle, high)
        return torch.addcmul(x_clean, delta.sign_(), size.sub_(per_image(high)).clamp_min_(0).minimum(room)).clamp_(
            0, 1
        )

    def vertex(self, gradient: Tensor, x_clean: Tensor, radius: Radius) -> Tensor:
        """The steepest values go to 0 or 1 in turn, until the budget is spent."""
        moves = _corner(gradient, x_clean).sub_(x_clean).flatten(1)
        slopes = moves.sign().mul_(gradient.flatten(1)).neg_()
        # Sorting all values would cost as much as a small model's gradient.
        count = int(3 * _widest(radius)) + 16
        while True:
            steepest = slopes.topk(min(count, slopes.shape[1])).indices
            chosen = moves.gather(1, steepest)
            room = chosen.abs()
            left = _column(radius) - room.cumsum(1)
            if count >= slopes.shape[1] or ((left[:, -1] <= 0) | (room[:, -1] == 0)).all():
                break
            count *= 4
        chosen = (left + room).clamp_min_(0).minimum(room).copysign_(chosen)
        return moves.zero_().scatter_(1, steepest, chosen).view_as(x_clean).add_(x_clean).clamp_(0, 1)

    def step_within(self, x: Tensor, gradient: Tensor, size: float, x_clean: Tensor, radius: Radius) -> Tensor:
        """Frank–Wolfe: `size` is the share of the way to the vertex, so no projection is needed."""
        x = x_clean.lerp(x, per_image((radius / self.distance(x, x_clean).clamp_min(TINY)).clamp_max(1)))
        return x.lerp_(self.vertex(gradient, x_clean, radius), min(size, 1)).clamp_(0, 1)


class L0(Sparse):
    """ε counts pixels. Any of a pixel's channels may take any value."""

    norm = "l0"
    usual_eps = 5.0
    momentum = 0.85
    roughness = 5.0

    def distance(self, x: Tensor, x_clean: Tensor) -> Tensor:
        return (x != x_clean).any(1).flatten(1).sum(1).float()

    def contains(self, x: Tensor, x_clean: Tensor) -> Tensor:
        return super().contains(x, x_clean) & (self.distance(x, x_clean) <= self.eps)

    def project_within(self, x: Tensor, x_clean: Tensor, radius: Radius) -> Tensor:
        """The nearest image in [0, 1] that is within `radius`."""
        clipped = x.clamp(0, 1)
        return _best_pixels((x - x_clean) ** 2 - (x - clipped) ** 2, clipped, x_clean, radius)

    def vertex(self, gradient: Tensor, x_clean: Tensor, radius: Radius) -> Tensor:
        corner = _corner(gradient, x_clean)
        return _best_pixels((x_clean - corner).mul_(gradient), corner, x_clean, radius)

    def step_within(self, x: Tensor, gradient: Tensor, size: float, x_clean: Tensor, radius: Radius) -> Tensor:
        """Points between two vertices lie outside, so every step goes all the way. Only momentum shortens it."""
        return self.vertex(gradient, x_clean, radius)


def _best_pixels(gains: Tensor, x: Tensor, x_clean: Tensor, count: Radius) -> Tensor:
    """`x_clean`, with those `count` pixels of `x` whose channels gain most together."""
    gains = gains.sum(1).flatten(1)
    best = gains.topk(int(min(_widest(count), gains.shape[1]))).indices
    allowed = torch.arange(1, best.shape[1] + 1, device=x.device) <= _column(count)
    taken = torch.zeros_like(gains, dtype=torch.bool).scatter_(1, best, allowed.expand_as(best))
    return torch.where(taken.view(len(x), 1, *x.shape[2:]), x, x_clean)


NORMS: dict[str, type[Threat]] = {"linf": Linf, "l2": L2, "dct": Dct, "l1": L1, "l0": L0}


def parse_threat(norm: str, eps: str | float) -> Threat:
    kind = NORMS.get(norm.lower())
    if kind is None:
        raise unknown_name("norm", norm, NORMS)
    radius = parse_number(eps, "--eps")
    if radius < 0:
        raise InputError(f"--eps cannot be negative, and {eps} is")
    if radius >= 1 and kind in (Linf, Dct):
        raise InputError(f"--eps {eps} allows any image, since pixels lie in [0, 1]: did you mean {radius:g}/255?")
    if kind is L0 and radius != int(radius):
        raise InputError(f"--eps counts pixels under --norm l0, so it must be a whole number, not {eps}")
    return kind(radius)


def parse_threats(norm: str, eps: str | float | Sequence[str | float]) -> list[Threat]:
    """By rising ε."""
    radii = listed(eps.numpy(force=True) if isinstance(eps, Tensor) else eps)
    if not radii:
        raise InputError("--eps needs a radius, such as 8/255")
    return sorted({parse_threat(norm, radius) for radius in radii}, key=lambda threat: threat.eps)


def searchable(threat: Threat) -> Ball:
    """For attacks and commands that take steps of a fixed length, which find little in a sparse ball."""
    if not isinstance(threat, Ball) or isinstance(threat, Sparse):
        attacks = "sieve, minimal or autoattack" if isinstance(threat, L1) else "sieve or minimal"
        raise InputError(f"--norm {threat.norm} is only for `robench attack` with --attack {attacks}")
    return threat
