"""Corrupts a batch of images on its own device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from robench.data.corruptions import blur, digital, noise, weather
from robench.data.corruptions.constants import BY_SIDE, nearest_side
from robench.data.corruptions.filters import to_levels
from robench.data.corruptions.names import GROUPS, Corruption
from robench.runtime.device import true_float32
from robench.runtime.seeding import derive_seed, seeded

_MODULES = {"noise": noise, "blur": blur, "weather": weather, "digital": digital}
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    name: getattr(_MODULES[group], name) for group, names in GROUPS.items() for name in names
}
"""Each takes pixels in [0, 1], which it leaves as they are, and returns new ones that may be out of range."""
VALUES_ON_A_CPU, VALUES_ON_A_GPU = 2**20, 2**24
"""How many are corrupted at a time. It is fixed, since it decides which random numbers an image gets."""


def corrupt(x: Tensor, corruption: Corruption, seed: int, side: int | None = None) -> Tensor:
    """N×C×H×W pixels in [0, 1], grey or RGB, to the same at 8 bits. `side` picks the constants of another size."""
    constants = BY_SIDE[side or nearest_side(x.shape[2:])][corruption.name][corruption.severity - 1]
    arguments = constants if isinstance(constants, tuple) else (constants,)
    count = max((VALUES_ON_A_CPU if x.is_cpu else VALUES_ON_A_GPU) // math.prod(x.shape[1:]), 1)
    corrupted = torch.empty_like(x, memory_format=torch.contiguous_format)
    with seeded(derive_seed(seed, *corruption)), true_float32(x.device):
        for part, out in zip(x.split(count), corrupted.split(count), strict=True):
            torch.div(to_levels(FUNCTIONS[corruption.name](part.contiguous(), *arguments)), 255, out=out)
    return corrupted
