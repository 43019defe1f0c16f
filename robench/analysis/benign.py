"""Harmless changes to images, which a detector of attacks should not take for one."""

import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robench.attacks.threats import Ball

JPEG_QUALITY = 75


def noisy(x: Tensor, threat: Ball) -> Tensor:
    """A full step in a random direction: as large as an attack, which uniform noise is not."""
    return threat.step(x, torch.randn_like(x), 1, x)


def recompressed(x: Tensor) -> Tensor:
    """As saved in a JPEG and read again. Channels other than RGB are compressed one by one."""
    planes = x if x.shape[1] == 3 else x.flatten(0, 1)[:, None]
    pixels = (planes * 255).round().byte().permute(0, 2, 3, 1).squeeze(3).cpu().numpy()
    again = np.stack([_through_jpeg(image) for image in pixels]).reshape(len(planes), *x.shape[2:], -1)
    return torch.from_numpy(again).permute(0, 3, 1, 2).reshape(x.shape).to(x) / 255


def _through_jpeg(pixels: np.ndarray) -> np.ndarray:
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return np.asarray(Image.open(file))
