"""Defocus, glass, motion and zoom blur."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from robench.data.corruptions.filters import as_channels, correlate, gaussian, random_bits, streak, to_levels, zoomed

DISK_REACH = 8
"""The official kernel reaches this far, or as far as a larger disk. Its smoothing is mirrored at that edge."""


def defocus_blur(x: Tensor, radius: float, smoothing: float) -> Tensor:
    reach = min(int(radius) + 1, max(DISK_REACH, int(radius)))
    down, across = np.ogrid[-reach : reach + 1, -reach : reach + 1]
    disk = (down**2 + across**2 <= radius**2).astype(float)
    mode = "mirror" if reach >= DISK_REACH else "constant"
    kernel = ndimage.gaussian_filter(disk / disk.sum(), smoothing, mode=mode, radius=1 if radius <= DISK_REACH else 2)
    return correlate(x, torch.from_numpy(kernel).to(x.device, x.dtype), (reach, reach), "reflect")


def glass_blur(x: Tensor, sigma: float, reach: int, rounds: int) -> Tensor:
    height, width = x.shape[2:]
    x = to_levels(gaussian(x, sigma, 4, "nearest")).div_(255)
    for _ in range(rounds):
        offsets = torch.zeros(len(x), height, width, dtype=torch.int32, device=x.device)
        inner = offsets[:, reach + 1 : height - reach + 1, reach + 1 : width - reach + 1]
        down, across = (random_bits(inner, 15).int().mul_(2 * reach).bitwise_right_shift_(15) - reach for _ in range(2))
        inner.copy_(down * width + across)
        x = x.flatten(2).gather(2, copied_from(offsets.flatten(1))[:, None].expand(-1, x.shape[1], -1)).view(x.shape)
    return gaussian(x, sigma, 4, "nearest")


def copied_from(offsets: Tensor) -> Tensor:
    """Where each pixel's value comes from, if from the last to the first each copies the one at its offset.

    That is what the official loop does, although it is written as a swap. A later pixel has been overwritten by the
    time that it is copied, so copies form chains, which pointer jumping follows for all pixels at once.
    """
    flat = offsets.flatten()
    places = torch.arange(len(flat), dtype=flat.dtype, device=flat.device)
    ends = places + flat.clamp_min(0)
    while not torch.equal(further := ends.index_select(0, ends), ends):
        ends = further
    return ((places + flat).index_select(0, ends).view(offsets.shape) - places.view(offsets.shape)[:, :1]).long()


def motion_blur(x: Tensor, radius: int, sigma: float) -> Tensor:
    return streak(x, radius, sigma, (-45, 45))


def zoom_blur(x: Tensor, step: float, count: int) -> Tensor:
    """The mean of the image and `count` enlargements of it, the first of which is by a factor of 1."""
    planes = as_channels(x)
    total = planes * 2
    # The step is rounded as in NumPy's arange, since it decides on which side of a whole pixel some crops end.
    for factor in 1 + np.arange(1, count) * ((1 + step) - 1):
        total += zoomed(planes, float(factor))
    return total.div_(count + 1).reshape(x.shape)
