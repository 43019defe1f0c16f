"""Gaussian, shot and impulse noise."""

from functools import lru_cache

import numpy as np
import torch
from scipy.special import pdtr
from torch import Tensor

QUANTILE_BITS = 12


def gaussian_noise(x: Tensor, sigma: float) -> Tensor:
    return torch.empty_like(x).normal_(0, sigma).add_(x)


def shot_noise(x: Tensor, photons: int) -> Tensor:
    """Poisson noise, where white is `photons` on average. A table of quantiles is far faster than `torch.poisson`."""
    places = (x * 255).round_().int().mul_(2**QUANTILE_BITS).add_(_random_bits(x, QUANTILE_BITS))
    return _poisson_quantiles(photons, x.device).index_select(0, places.flatten()).view(x.shape).float().div_(photons)


@lru_cache(maxsize=8)
def _poisson_quantiles(photons: int, device: torch.device) -> Tensor:
    """For each 8-bit level in turn. Counts above `photons` would be clipped to white anyway."""
    cumulative = pdtr(np.arange(photons), np.arange(256)[:, None] / 255 * photons)
    shares = (np.arange(2**QUANTILE_BITS) + 0.5) / 2**QUANTILE_BITS
    return torch.from_numpy(np.concatenate([row.searchsorted(shares) for row in cumulative])).short().to(device)


def impulse_noise(x: Tensor, share: float) -> Tensor:
    """This share of the values becomes 0 or 1, each channel by itself."""
    draws, each = _random_bits(x, 15), round(share / 2 * 2**15)
    # Zero for all draws but the lowest and the highest, which take the value out of range.
    return draws.sub_(draws.clamp(each, 2**15 - 1 - each)).float().add_(x)


def _random_bits(like: Tensor, bits: int) -> Tensor:
    """Uniform integers below 2**bits, of at most 15 bits."""
    if not like.is_cpu:
        return torch.randint_like(like, 2**bits, dtype=torch.int16)
    # Drawing is the slow part on a CPU, so each draw gives four.
    draws = torch.empty(-(-like.numel() // 4), dtype=torch.int64).random_()
    return draws.view(torch.int16)[: like.numel()].view(like.shape).bitwise_and_(2**bits - 1)
