"""Contrast, elastic transform, pixelation and JPEG compression."""

import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from robench.data.corruptions.separable import box_resized, gaussian


def contrast(x: Tensor, kept: float) -> Tensor:
    return torch.add(x.mean((2, 3), keepdim=True) * (1 - kept), x, alpha=kept)


def elastic_transform(x: Tensor, strength: float, sigma: float, shift: float) -> Tensor:
    """A random affine map, and then a smooth random displacement. `shift` is a share of the shorter side."""
    height, width = x.shape[2:]
    down, across = torch.arange(height, device=x.device)[:, None], torch.arange(width, device=x.device)
    maps = _random_affine(x, shift)[..., None, None]
    places = (maps[:, 0] * (across - width // 2) + maps[:, 2]) + maps[:, 1] * (down - height // 2)
    warped = _sampled(x, places, align_corners=True)
    places = gaussian(places.uniform_(-strength, strength), sigma, 3, "symmetric").contiguous()
    places[:, 0] += across.float()
    places[:, 1] += down.float()
    return _sampled(warped, places, align_corners=False)


def _random_affine(x: Tensor, shift: float) -> Tensor:
    """N×3×2: from (x, y, 1) about the centre, to where that pixel was before three corners of a square moved."""
    height, width = x.shape[2:]
    side = min(height, width)
    corners = x.new_tensor([[1, 1], [1, -1], [-1, -1]]) * max(side // 3, 1)
    moved = corners + x.new_empty(len(x), 3, 2).uniform_(-shift * side, shift * side)
    inverse, _ = torch.linalg.inv_ex(functional.pad(moved, (0, 1), value=1))
    return inverse @ (corners + x.new_tensor([width // 2, height // 2]))


def _sampled(x: Tensor, places: Tensor, align_corners: bool) -> Tensor:
    """Bilinearly at N×2×H×W pixel coordinates, which it overwrites.

    The image is reflected about its outermost pixels with `align_corners`, and otherwise about their outer edges.
    """
    for axis, side in enumerate((x.shape[3], x.shape[2])):
        scale, start = (2 / max(side - 1, 1), -1.0) if align_corners else (2 / side, 1 / side - 1)
        places[:, axis].mul_(scale).add_(start)
    return functional.grid_sample(x, places.movedim(1, 3), padding_mode="reflection", align_corners=align_corners)


def pixelate(x: Tensor, scale: float) -> Tensor:
    """Pillow's box filter down and up again. It rounds to 8 bits after each axis, and rounds halves up."""
    height, width = x.shape[2:]
    small = box_resized(x, 3, max(int(width * scale), 1)).mul_(255).add_(0.501).floor_()
    small = box_resized(small, 2, max(int(height * scale), 1)).add_(0.501).floor_().div_(255)
    return box_resized(box_resized(small, 3, width), 2, height)


def jpeg_compression(x: Tensor, quality: int) -> Tensor:
    """On the CPU, since only libjpeg gives the official pixels."""
    images = (x * 255).round_().byte().cpu().numpy()
    for image in images:
        planes = [Image.fromarray(plane) for plane in image]
        Image.merge("RGB" if len(planes) == 3 else "L", planes).save(file := io.BytesIO(), "JPEG", quality=quality)
        image[:] = [np.asarray(plane) for plane in Image.open(file, formats=["JPEG"]).split()]
    return torch.from_numpy(images).to(x.device).float().div_(255)
