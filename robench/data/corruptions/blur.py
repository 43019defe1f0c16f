"""Defocus, glass, motion and zoom blur."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from robench.data.corruptions.filters import correlate, streak, zoomed
from robench.data.corruptions.pixels import to_8_bits
from robench.data.corruptions.separable import gaussian

DISK_REACH = 8
"""The official kernel reaches this far, or as far as a larger disk. Its smoothing is mirrored at that edge."""


def defocus_blur(x: Tensor, radius: float, smoothing: float) -> Tensor:
    reach = min(int(radius) + 1, max(DISK_REACH, int(radius)))
    down, across = np.ogrid[-reach : reach + 1, -reach : reach + 1]
    disk = (down**2 + across**2 <= radius**2).astype(float)
    mode = "mirror" if reach >= DISK_REACH else "constant"
    kernel = ndimage.gaussian_filter(disk / disk.sum(), smoothing, mode=mode, radius=1 if radius <= DISK_REACH else 2)
    return correlate(x, torch.from_numpy(kernel).float().to(x.device), (reach, reach), "reflect")


def glass_blur(x: Tensor, sigma: float, reach: int, rounds: int) -> Tensor:
    """Blurs, lets each pixel copy a random neighbour in each round, and blurs again."""
    count, _, height, width = x.shape
    offsets = x.new_zeros(count, height, width, dtype=torch.int32)
    inner = offsets[:, reach + 1 : height - reach + 1, reach + 1 : width - reach + 1]
    sources = torch.arange(height * width, dtype=torch.int32, device=x.device).repeat(count)
    steps = torch.arange(-reach, reach, dtype=torch.int32, device=x.device)
    neighbours = (steps[:, None] * width + steps).flatten()
    for _ in range(rounds):
        chosen = torch.randint(len(neighbours), (inner.numel(),), dtype=torch.int32, device=x.device)
        inner.copy_(neighbours.index_select(0, chosen).view(inner.shape))
        sources = sources.index_select(0, copied_from(offsets.flatten()))
    blurred = to_8_bits(gaussian(x, sigma, 4, "edge"), torch.empty_like(x)).flatten(2)
    shuffled = blurred.gather(2, sources.long().view(count, 1, -1).expand_as(blurred))
    return gaussian(shuffled.view(x.shape), sigma, 4, "edge")


def copied_from(offsets: Tensor) -> Tensor:
    """Where each pixel's value comes from, if from the last to the first each copies the one at its offset.

    That is what the official loop does, although it is written as a swap. A later pixel has been overwritten by the
    time that it is copied, so copies form chains, which pointer jumping follows for all pixels at once.
    """
    places = torch.arange(len(offsets), dtype=offsets.dtype, device=offsets.device)
    ends = offsets.clamp_min(0).add_(places)
    while not torch.equal(further := ends.index_select(0, ends), ends):
        ends = further
    return places.add_(offsets).index_select(0, ends)


def motion_blur(x: Tensor, radius: int, sigma: float) -> Tensor:
    return streak(x, radius, sigma, (-45, 45))


def zoom_blur(x: Tensor, step: float, count: int) -> Tensor:
    """The mean of the image and `count` enlargements of it, the first of which is by a factor of 1."""
    # As the interleaved channels of one image, so that the interpolation is vectorised over the batch.
    planes = x.flatten(0, 1)[None].contiguous(memory_format=torch.channels_last)
    total = planes * 2
    # The step is rounded as in NumPy's arange, since it decides on which side of a whole pixel some crops end.
    for factor in 1 + np.arange(1, count) * ((1 + step) - 1):
        total += zoomed(planes, float(factor))
    return total.div_(count + 1).reshape(x.shape)
