"""Random changes to a rectangle of each image's perturbation, after Andriushchenko et al.'s Square attack."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

CHANNEL_SHARE = 0.15
"""Under L∞ one channel changes, and each of the others with this probability."""
HALF_WAVES = 2.0
"""The most that fit across an L2 patch."""


def with_signs(direction: Tensor, height: int, width: int, striped: bool) -> Tensor:
    """For L∞. A channel takes the sign that most of it did not have, so no query is spent on an unchanged image."""
    flat, pixels = direction.flatten(2), _rectangles(direction, height, width)
    old, draws = flat.gather(2, pixels), torch.rand_like(flat[:, :, :1])
    changes = (draws < CHANNEL_SHARE) | (draws == draws.amin(1, keepdim=True))
    pattern = _stripes(direction, width).repeat(1, height)[:, None] if striped else 1.0
    new = torch.where((old * pattern).sum(2, keepdim=True) > 0, -1.0, 1.0) * pattern
    return flat.scatter(2, pixels, torch.where(changes, new, old)).view_as(direction)


def with_wave(direction: Tensor, height: int, width: int, striped: bool, length: float) -> Tensor:
    """For L2. Adds a smooth wave of a random colour and of this `length`."""
    down, across = _waves(direction, height), _waves(direction, width)
    if striped:
        across *= _stripes(direction, width)
    colour = length * normalize(torch.randn_like(direction[:, :, 0, :1]))
    wave = colour * (down[:, :, None] * across[:, None]).flatten(1)[:, None]
    flat, pixels = direction.flatten(2), _rectangles(direction, height, width)
    return flat.scatter(2, pixels, wave.add_(flat.gather(2, pixels))).view_as(direction)


def _rectangles(x: Tensor, height: int, width: int) -> Tensor:
    """Images × channels × the flat indices of a rectangle."""

    def runs(extent: int, run: int) -> Tensor:
        # Those that stick out are moved inside, or the edges would hardly ever be covered.
        first = torch.randint(-(run // 2), extent - run + run // 2 + 1, (len(x), 1), device=x.device)
        return first.clamp_(0, extent - run) + torch.arange(run, device=x.device)

    rows, columns = runs(x.shape[2], height), runs(x.shape[3], width)
    return (rows[:, :, None] * x.shape[3] + columns[:, None]).flatten(1)[:, None].expand(-1, x.shape[1], -1)


def _stripes(x: Tensor, width: int) -> Tensor:
    return torch.where(torch.rand(len(x), width, device=x.device) < 0.5, -1.0, 1.0)


def _waves(x: Tensor, extent: int) -> Tensor:
    frequency, phase = torch.rand(2, len(x), 1, device=x.device)
    places = (torch.arange(extent, device=x.device) + 0.5) * (HALF_WAVES / extent)
    return normalize(torch.cos(math.pi * (places * frequency + 2 * phase)))
