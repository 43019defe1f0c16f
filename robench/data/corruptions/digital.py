"""Contrast, elastic transform, pixelation and JPEG compression."""

import io
from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from robench.data.corruptions.filters import gaussian


def contrast(x: Tensor, kept: float) -> Tensor:
    return torch.add(x.mean((2, 3), keepdim=True) * (1 - kept), x, alpha=kept)


def elastic_transform(x: Tensor, strength: float, sigma: float, shift: float) -> Tensor:
    """An affine map that moves three points by up to `shift` pixels, and then a smooth random displacement."""
    height, width = x.shape[2:]
    down, across = (torch.arange(side, dtype=x.dtype, device=x.device) for side in (height, width))
    # On a small image, the official shift would fold the three points over each other.
    half = max(min(height, width) / 3, 1)
    maps = _random_affine(x, int(half), min(shift, 0.7 * int(half)))[..., None, None]
    from_centre = across - width // 2, (down - height // 2)[:, None]
    places = (maps[:, 0] * from_centre[0] + maps[:, 2]) + maps[:, 1] * from_centre[1]
    places[:, 0] += width // 2
    places[:, 1] += height // 2
    x = _sampled(x, places, mirrored=True)
    places = gaussian(torch.empty_like(places).uniform_(-strength, strength), sigma, 3, "reflect")
    places[:, 0] += across
    places[:, 1] += down[:, None]
    return _sampled(x, places, mirrored=False)


def _random_affine(x: Tensor, half: int, shift: float) -> Tensor:
    """N×3×2: from (x, y, 1) about the centre, to where that pixel was before three corners of a square moved."""
    corners = torch.tensor([[1.0, 1.0], [1.0, -1.0], [-1.0, -1.0]], device=x.device) * half
    moved = corners + x.new_empty(len(x), 3, 2).uniform_(-shift, shift)
    inverse, _ = torch.linalg.inv_ex(functional.pad(moved, (0, 1), value=1))
    return inverse @ corners


def _sampled(x: Tensor, places: Tensor, mirrored: bool) -> Tensor:
    """Bilinearly at N×2×H×W pixel coordinates. Beyond it, the image reflects about its last pixel or else its edge."""
    for axis, side in enumerate((x.shape[3], x.shape[2])):
        scale, start = (2 / max(side - 1, 1), -1.0) if mirrored else (2 / side, 1 / side - 1)
        places[:, axis].mul_(scale).add_(start)
    return functional.grid_sample(x, places.movedim(1, 3), padding_mode="reflection", align_corners=mirrored)


def pixelate(x: Tensor, scale: float) -> Tensor:
    """Pillow's box filter down and up again, which rounds to 8 bits after each axis."""
    (shrink_down, rows), (shrink_across, columns) = (_box_filter(side, scale, x.device) for side in x.shape[2:])
    levels = ((x * 255) @ shrink_across.T).add_(0.501).floor_()
    levels = (shrink_down @ levels).add_(0.501).floor_().div_(255)
    return levels.gather(3, columns.expand(*levels.shape[:3], -1)).index_select(2, rows)


@lru_cache(maxsize=16)
def _box_filter(side: int, scale: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """The matrix that shrinks an axis, and the small pixel that each large one then takes."""

    def resizing(before: int, after: int) -> Tensor:
        identity = Image.fromarray(np.eye(before, dtype=np.float32))
        return torch.from_numpy(np.array(identity.resize((before, after), Image.Resampling.BOX))).to(device)

    small = max(int(side * scale), 1)
    return resizing(side, small), resizing(small, side).argmax(1)


def jpeg_compression(x: Tensor, quality: int) -> Tensor:
    """On the CPU, since only libjpeg gives the official pixels."""
    images = (x * 255).round_().byte().cpu().numpy()
    for image in images:
        planes = [Image.fromarray(plane) for plane in image]
        Image.merge("RGB" if len(planes) == 3 else "L", planes).save(file := io.BytesIO(), "JPEG", quality=quality)
        image[:] = [np.asarray(plane) for plane in Image.open(file, formats=["JPEG"]).split()]
    return torch.from_numpy(images).to(x.device).float().div_(255)
