"""Batches of training images: cached and augmented on the device when they fit, streamed when they do not."""

from collections.abc import Iterator
from math import prod

import numpy as np
import torch
from torch import Tensor

from robench import progress
from robench.data.images import ImageSet, row_chunks

HOST_BYTES = 2 << 30
"""How much may be cached when the device shares the machine's memory."""


class BatchLoader:
    def __init__(self, images: ImageSet, device: torch.device) -> None:
        self.images, self.device = images, device
        self.labels = images.labels.to(device)
        self.cached = _cached_on(device, images)
        if self.cached is None:
            images.verify()

    def batches(self, order: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The pixels and labels of each row of `order`."""
        on_device = order.to(self.device)
        if self.cached is None:
            pixels = (self.images.read(rows).to(self.device) for rows in order)
        else:
            scale = 255 if self.cached.dtype == torch.uint8 else 1
            pixels = (self.cached.index_select(0, rows).float().div_(scale) for rows in on_device)
        return zip(pixels, self.labels[on_device], strict=True)


def _cached_on(device: torch.device, images: ImageSet) -> Tensor | None:
    """All of the pixels, as bytes if that loses nothing. None if they would take too much memory."""
    room = torch.cuda.mem_get_info(device)[0] // 3 if device.type == "cuda" else HOST_BYTES
    for dtype in (torch.uint8, torch.float32):
        if len(images) * prod(images.shape) * dtype.itemsize <= room:
            cached = torch.empty(len(images), *images.shape, dtype=dtype, device=device)
            if _fill(cached, images):
                return cached
    return None


def _fill(cached: Tensor, images: ImageSet) -> bool:
    with progress.task(f"Reading {images.name}", len(images)) as advance:
        for rows in row_chunks(np.arange(len(images)), images.shape):
            pixels = images.read(rows)
            if cached.dtype == torch.uint8:
                levels = (pixels * 255).round_()
                if not torch.equal(levels / 255, pixels):
                    return False
                pixels = levels
            cached[rows[0] : rows[-1] + 1] = pixels.to(cached.dtype)
            advance(len(rows))
    return True


def augment(x: Tensor, shift: float, flip: bool) -> Tensor:
    """Pads each image by reflection with `shift` of its side, crops it at random, and mirrors half of the images."""
    if not shift and not flip:
        return x
    count, channels, height, width = x.shape
    rows, columns = (_shifted(count, side, round(shift * side), x.device) for side in (height, width))
    if flip:
        columns = torch.where(torch.rand(count, 1, device=x.device) < 0.5, columns.flip(1), columns)
    cells = (rows[:, :, None] * width + columns[:, None, :]).view(count, 1, -1)
    return x.flatten(2).gather(2, cells.expand(-1, channels, -1)).view_as(x)


def _shifted(count: int, side: int, padding: int, device: torch.device) -> Tensor:
    places = torch.arange(side, device=device) + torch.randint(-padding, padding + 1, (count, 1), device=device)
    return side - 1 - (side - 1 - places.abs()).abs()
