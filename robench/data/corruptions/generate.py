"""Corrupts a batch of images on its own device."""

from collections.abc import Callable

import torch
from torch import Tensor

from robench.data.corruptions import blur, digital, noise, weather
from robench.data.corruptions.constants import BY_SIDE, nearest_side
from robench.data.corruptions.names import GROUPS, Corruption
from robench.data.corruptions.pixels import to_8_bits
from robench.errors import InputError
from robench.runtime.numerics import reproducible
from robench.runtime.seeding import derive_seed, seeded

_MODULES = {"noise": noise, "blur": blur, "weather": weather, "digital": digital}
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    name: getattr(_MODULES[group], name) for group, names in GROUPS.items() for name in names
}
"""Each takes pixels in [0, 1], which it leaves as they are, and returns new ones that may be out of range."""
PIXELS_ON_A_CPU, PIXELS_ON_A_GPU = 8 * 224**2, 128 * 224**2
"""How many are corrupted at a time. It is fixed, since it decides which random numbers an image gets."""


def corrupt(x: Tensor, corruption: Corruption, seed: int, side: int | None = None) -> Tensor:
    """N×C×H×W pixels in [0, 1], grey or RGB, to the same at 8 bits. `side` picks the constants of another size.

    The same images and seed give the same result on the same kind of device. An image's random numbers depend on its
    place in `x`, so pass fixed chunks, each with its own seed, rather than a model's batches.
    """
    if x.shape[1] not in (1, 3):
        raise InputError(f"corruptions need grey or RGB images, but these have {x.shape[1]} channels")
    constants = BY_SIDE[side or nearest_side(x.shape[2:])][corruption.name][corruption.severity - 1]
    arguments = constants if isinstance(constants, tuple) else (constants,)
    # By the longer side, since fog is drawn on a square.
    count = max((PIXELS_ON_A_CPU if x.is_cpu else PIXELS_ON_A_GPU) // max(x.shape[2:]) ** 2, 1)
    with seeded(derive_seed(seed, *corruption)), reproducible(x.device):
        corrupted = x.new_empty(x.shape, dtype=torch.float32)
        for start in range(0, len(x), count):
            part = x[start : start + count].detach().float().contiguous()
            to_8_bits(FUNCTIONS[corruption.name](part, *arguments), corrupted[start : start + count])
    return corrupted
