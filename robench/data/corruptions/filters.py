"""The filters that several corruptions share. Images are N×C×H×W, and may be smaller than a kernel."""

import math
from functools import lru_cache

import numpy as np
import torch
from scipy import fft, ndimage
from torch import Tensor
from torch.nn import functional

from robench.data.transform import LUMA



def to_levels(x: Tensor) -> Tensor:
    """Whole numbers from 0 to 255, in place. The official sets round down, which float32 must not make a level more."""
    return x.mul_(255).add_(1e-3).clamp_(0, 255).floor_()


def as_channels(x: Tensor) -> Tensor:
    """One image whose channels are those of all images, interleaved. Kernels then vectorise over the batch."""
    return x.flatten(0, 1)[None].contiguous(memory_format=torch.channels_last)


def gaussian(x: Tensor, sigma: float, truncate: float, mode: str) -> Tensor:
    """As `scipy.ndimage.gaussian_filter` over height and width."""
    down, across = (_gaussian_matrix(side, sigma, truncate, mode, x.device) for side in x.shape[2:])
    return down @ (x @ across.T)


@lru_cache(maxsize=32)
def _gaussian_matrix(side: int, sigma: float, truncate: float, mode: str, device: torch.device) -> Tensor:
    weights = ndimage.gaussian_filter(np.eye(side), (sigma, 0), mode=mode, truncate=truncate)
    # Products of tiny weights would be subnormal numbers, on which a CPU is slow.
    return torch.from_numpy(np.where(weights > 1e-12, weights, 0)).float().to(device)


def correlate(x: Tensor, kernels: Tensor, origin: tuple[int, int], mode: str) -> Tensor:
    """With one kernel, or one for each image. `origin` is its place for the pixel itself, and `mode` is NumPy's pad."""
    height, width = x.shape[2:]
    for axis, before, taps in zip((2, 3), origin, kernels.shape[-2:], strict=True):
        side = x.shape[axis]
        after = fft.next_fast_len(side + taps - 1, real=True) - side - before
        places = torch.from_numpy(np.pad(np.arange(side), (before, after), mode)).to(x.device)  # type: ignore[call-overload]
        ends = x.index_select(axis, places[:before]), x.index_select(axis, places[before + side :])
        x = torch.cat([ends[0], x, ends[1]], axis)
    spectrum = torch.fft.rfft2(x).mul_(torch.fft.rfft2(kernels, x.shape[2:]).conj_physical())
    return torch.fft.irfft2(spectrum, x.shape[2:])[..., :height, :width]


def streak(x: Tensor, radius: int, sigma: float, degrees: tuple[float, float]) -> Tensor:
    """Half a Gaussian along a line, as ImageMagick's motion blur. Each image has its own angle within `degrees`."""
    steps = torch.arange(2 * radius + 1, device=x.device)
    weights = (-0.5 * (steps / sigma) ** 2).softmax(0)
    angles = x.new_empty(len(x), 1).uniform_(*map(math.radians, degrees))
    down, across = ((steps * part - 0.5).ceil().long() for part in (angles.sin(), angles.cos()))
    # The kernel is only as large as these angles need, which keeps the padding small.
    ends = np.radians(np.linspace(*degrees, 91))
    (top, bottom), (left, right) = (
        (math.ceil(-min(part.min(), 0)), math.ceil(max(part.max(), 0)))
        for part in (2 * radius * np.sin(ends), 2 * radius * np.cos(ends))
    )
    shape = top + bottom + 1, left + right + 1
    places = (down + top) * shape[1] + across + left
    kernels = x.new_zeros(len(x), math.prod(shape)).scatter_add_(1, places, weights.expand(len(x), -1))
    return correlate(x, kernels.view(-1, 1, *shape), (top, left), "edge")


def zoomed(x: Tensor, factor: float) -> Tensor:
    """The centre, enlarged to the whole image, on the sampling grid of `scipy.ndimage.zoom`."""
    height, width = x.shape[2:]
    centre = _centre(x, math.ceil(height / factor), math.ceil(width / factor))
    size = [round(side * factor) for side in centre.shape[2:]]
    return _centre(functional.interpolate(centre, size, mode="bilinear", align_corners=True), height, width)


def _centre(x: Tensor, height: int, width: int) -> Tensor:
    top, left = (x.shape[2] - height) // 2, (x.shape[3] - width) // 2
    return x[..., top : top + height, left : left + width]


def grey(x: Tensor) -> Tensor:
    if x.shape[1] == 1:
        return x
    red, green, blue = LUMA.tolist()
    return (x[:, :1] * red).add_(x[:, 1:2], alpha=green).add_(x[:, 2:], alpha=blue)


def random_bits(like: Tensor, bits: int) -> Tensor:
    """Uniform integers below 2**bits, of at most 15 bits. Four come from each draw, since drawing is the slow part."""
    draws = torch.empty(-(-like.numel() // 4), dtype=torch.int64, device=like.device).random_()
    return draws.view(torch.int16)[: like.numel()].view(like.shape) & (2**bits - 1)
