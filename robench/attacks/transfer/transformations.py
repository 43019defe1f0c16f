"""Random input transformations. Each takes a batch, its random numbers and ε per pixel, and treats all images alike."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from random import Random

import torch
from torch import Tensor
from torch.nn import functional

Transformation = Callable[[Tensor, Random, float], Tensor]
Operator = Callable[[Tensor, Random], Tensor]

BLOCKS = 3
"""Along each side, in BSR and SIA."""
SMALL_SIDE = 32
"""Shrinking images below this loses what the classes depend on."""


def unchanged(x: Tensor, random: Random, eps: float) -> Tensor:
    return x


def affine(x: Tensor, random: Random, eps: float) -> Tensor:
    """Noise of up to 4ε, then a zoom, turn, shift and flip. Small images survive it, unlike those of BSR and OPS."""
    smallest = min(max(SMALL_SIDE / min(x.shape[2:]), 1 / 2), 1)
    zoom = math.exp(random.uniform(math.log(smallest), math.log(4 / 3)))
    across, down = (random.uniform(-1, 1) * (abs(1 / zoom - 1) + 0.1) for _ in range(2))
    x = _noisy(x, random, random.uniform(0, 4 * eps))
    return _warped(x.flip(3) if random.random() < 0.3 else x, random.uniform(-10, 10), zoom, across, down)


def neighbour(x: Tensor, random: Random, eps: float) -> Tensor:
    """Where variance tuning samples its gradients."""
    return _noisy(x, random, 1.5 * eps)


def block_shuffle(x: Tensor, random: Random, eps: float) -> Tensor:
    """BSR (Wang et al., 2024): shuffles strips, rotates each, and shuffles the blocks within it."""
    first, second = random.sample([2, 3], 2)
    strips = [_warped(strip, random.uniform(-24, 24)) for strip in _shuffled(x, random, first)]
    return torch.cat([torch.cat(_shuffled(strip, random, second), second) for strip in strips], first)


def block_operators(x: Tensor, random: Random, eps: float) -> Tensor:
    """SIA (Wang et al., 2023): each block stays in its place and gets its own operator."""
    rows, columns = (_lengths(side, random.sample(range(1, side), min(BLOCKS, side) - 1)) for side in x.shape[2:])
    strips = [[random.choice(_SIA)(block, random) for block in strip.split(columns, 3)] for strip in x.split(rows, 2)]
    return torch.cat([torch.cat(blocks, 3) for blocks in strips], 2)


def operator_chain(x: Tensor, random: Random, eps: float) -> Tensor:
    """OPS (Guo et al., 2025): noise of up to 3ε, then two to four operators."""
    x = _noisy(x, random, random.randint(1, 6) * eps / 2)
    for operator in random.choices(_OPS, k=random.randint(2, 4)):
        x = operator(x, random)
    return x


def _lengths(side: int, cuts: list[int]) -> list[int]:
    """Of the pieces. None is empty, so a very small image has fewer."""
    return [end - start for start, end in pairwise(sorted({0, *cuts, side}))]


def _shuffled(x: Tensor, random: Random, dim: int) -> list[Tensor]:
    ends = list(accumulate(random.uniform(1, 2) for _ in range(BLOCKS)))
    pieces = x.split(_lengths(x.shape[dim], [round(x.shape[dim] * end / ends[-1]) for end in ends]), dim)
    return random.sample(pieces, len(pieces))


def _noisy(x: Tensor, random: Random, radius: float) -> Tensor:
    generator = torch.Generator().manual_seed(random.getrandbits(32))
    return (x + torch.empty(x.shape[1:]).uniform_(-radius, radius, generator=generator).to(x)).clamp(0, 1)


def _rolled(x: Tensor, random: Random, dim: int) -> Tensor:
    return x.roll(random.randrange(x.shape[dim]), dim)


def _rotated(x: Tensor, random: Random, degrees: float) -> Tensor:
    return _warped(x, degrees)


def _warped(x: Tensor, degrees: float, zoom: float = 1, across: float = 0, down: float = 0) -> Tensor:
    """Onto black. The shifts are in half sides."""
    cos, sin = math.cos(math.radians(degrees)) / zoom, math.sin(math.radians(degrees)) / zoom
    aspect = x.shape[2] / x.shape[3]
    matrix = x.new_tensor([[[cos, -sin * aspect, across], [sin / aspect, cos, down]]])
    grid = functional.affine_grid(matrix, [1, *x.shape[1:]], align_corners=False)
    return functional.grid_sample(x, grid.expand(len(x), -1, -1, -1), align_corners=False)


def _shrunk(x: Tensor, random: Random, most: float) -> Tensor:
    """By a factor of up to `most`, and placed at random on black."""
    scale = random.uniform(1 / most, 1)
    size = [math.ceil(scale * side) for side in x.shape[2:]]
    rows, columns = x.shape[2] - size[0], x.shape[3] - size[1]
    top, left = random.randint(0, rows), random.randint(0, columns)
    return functional.pad(functional.interpolate(x, size, mode="bilinear"), (left, columns - left, top, rows - top))


def _dimmed(x: Tensor, random: Random, divisor: int) -> Tensor:
    return x / divisor


_MOVES: list[Operator] = [
    partial(_rolled, dim=2),
    partial(_rolled, dim=3),
    lambda x, _: x.flip(2),
    lambda x, _: x.flip(3),
    lambda x, _: x.flip(2, 3),
]
_SIA: list[Operator] = [*_MOVES, lambda x, random: x * random.random(), partial(_noisy, radius=16 / 255)]
_OPS: list[Operator] = [
    lambda x, _: x,
    *_MOVES,
    *(partial(_rotated, degrees=degrees) for degrees in (5, -5, 15, -15, 45, -45, 90, -90)),
    *(partial(_dimmed, divisor=divisor) for divisor in range(2, 9)),
    *(partial(_shrunk, most=tenths / 10) for tenths in range(11, 30, 2)),
]
