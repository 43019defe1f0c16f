"""Convolution, motion streaks and zooming. Images are N×C×H×W, and may be smaller than a kernel."""

import math

import numpy as np
import torch
from scipy import fft
from torch import Tensor
from torch.nn import functional

from robench.data.corruptions.separable import Border


def correlate(x: Tensor, kernels: Tensor, origin: tuple[int, int], border: Border) -> Tensor:
    """With one kernel, or one for each image. `origin` is its place for the pixel itself."""
    (height, width), (top, left) = x.shape[2:], origin
    rows, columns = (taps - 1 for taps in kernels.shape[-2:])
    size = [fft.next_fast_len(side, real=True) for side in (height + rows, width + columns)]
    padded = x.new_empty(*x.shape[:2], *size)
    padded[..., top : top + height, left : left + width] = x
    _fill_border(padded[..., top : top + height, :], 3, left, width, border)
    _fill_border(padded, 2, top, height, border)
    spectrum = torch.fft.rfft2(padded).mul_(torch.fft.rfft2(kernels.flip(-2, -1), size))
    return torch.fft.irfft2(spectrum, size)[..., rows : rows + height, columns : columns + width]


def _fill_border(padded: Tensor, axis: int, start: int, side: int, border: Border) -> None:
    """torch's own padding refuses to reflect by more than the image's size."""
    end = start + side
    places = np.pad(np.arange(start, end), (start, padded.shape[axis] - end), border)
    lines, sources = padded.movedim(axis, 0), torch.from_numpy(places).to(padded.device)
    for margin in (slice(start), slice(end, None)):
        lines[margin] = lines[sources[margin]]


def streak(x: Tensor, radius: int, sigma: float, degrees: tuple[float, float]) -> Tensor:
    """Half a Gaussian along a line, as ImageMagick's motion blur. Each image has its own angle within `degrees`."""
    length = min(2 * radius, math.ceil(5 * sigma))  # further taps add less than a thousandth of a level
    steps = torch.arange(length + 1, device=x.device)
    weights = (-0.5 * (steps / sigma) ** 2).softmax(0)
    angles = x.new_empty(len(x), 1).uniform_(*map(math.radians, degrees))
    down, across = ((steps * part - 0.5).ceil().long() for part in (angles.sin(), angles.cos()))
    # The kernel is only as large as these angles need, which keeps the padding small.
    ends = np.radians(np.linspace(*degrees, 91))
    (top, bottom), (left, right) = (
        (math.ceil(-min(part.min(), 0)), math.ceil(max(part.max(), 0)))
        for part in (length * np.sin(ends), length * np.cos(ends))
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
