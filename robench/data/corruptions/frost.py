"""Textures of frost. The official sets use five photographs, and these are drawn to have their colour and contrast."""

from functools import cache, lru_cache

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

SIDE, NEEDLES = 400, 1500
TEXTURES = (
    # The mean colour, and the standard deviations of the crystals, of the grain and of the haze.
    ((0.30, 0.58, 0.65), 0.022, 0.028, 0.045),
    ((0.79, 0.81, 0.84), 0.036, 0.030, 0.055),
    ((0.79, 0.81, 0.84), 0.036, 0.030, 0.055),
    ((0.54, 0.60, 0.65), 0.058, 0.045, 0.065),
    ((0.44, 0.48, 0.53), 0.075, 0.060, 0.125),
)


@lru_cache(maxsize=2)
def frost_textures(scale: float, height: int, width: int, device: torch.device) -> Tensor:
    """5×3×H×W, repeated until a crop of this size can start anywhere in the first tile."""
    side = round(SIDE * scale)
    # Without antialiasing, as the photographs were shrunk: their grain stays.
    tiles = torch.nn.functional.interpolate(_tiles(), (side, side), mode="bilinear")
    rows, columns = (torch.arange(side + length - 1) % side for length in (height, width))
    return tiles[:, :, rows][..., columns].to(device)


@cache
def _tiles() -> Tensor:
    # NumPy promises that RandomState's stream never changes.
    random, tiles = np.random.RandomState(0), []
    for colour, crystals, grain, haze in TEXTURES:
        layers = crystals * _crystals(random) + grain * _fractal(random, 0.5) + haze * _fractal(random, 1.4)
        tiles.append((np.array(colour)[:, None, None] + layers).clip(0, 1))
    return torch.from_numpy(np.stack(tiles)).float()


def _crystals(random: np.random.RandomState) -> np.ndarray:
    """Needles, each with two branches at 60°. They are drawn on a larger canvas that is folded into a seamless tile."""
    canvas = Image.new("L", (2 * SIDE, 2 * SIDE))
    draw = ImageDraw.Draw(canvas)
    for across, down, turn, size, shade in random.rand(NEEDLES, 5):
        start, needle = complex(across + 0.5, down + 0.5) * SIDE, (6 + 40 * size**2) * np.exp(2j * np.pi * turn)
        branches = [(start + needle / 2, needle / 3 * np.exp(side * 1j * np.pi / 3)) for side in (-1, 1)]
        for root, line in [(start, needle), *branches]:
            ends = root.real, root.imag, (root + line).real, (root + line).imag
            draw.line(ends, fill=int(60 + 195 * shade), width=1 + int(3 * size))
    return _standardised(np.asarray(canvas, float).reshape(2, SIDE, 2, SIDE).max((0, 2)))


def _fractal(random: np.random.RandomState, exponent: float) -> np.ndarray:
    """Noise whose amplitude falls with this power of the frequency."""
    frequency = np.hypot(np.fft.fftfreq(SIDE)[:, None], np.fft.rfftfreq(SIDE)).clip(1 / SIDE)
    return _standardised(np.fft.irfft2(np.fft.rfft2(random.randn(SIDE, SIDE)) / frequency**exponent))


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / values.std()
