"""Snow, frost, fog and brightness."""

import torch
from torch import Tensor

from robench.data.corruptions.filters import streak, zoomed
from robench.data.corruptions.frost import frost_textures
from robench.data.corruptions.pixels import grey


def snow(
    x: Tensor, mean: float, std: float, zoom: float, threshold: float, radius: int, sigma: float, kept: float
) -> Tensor:
    """The peaks of enlarged noise, drawn out into streaks, over an image of which all but `kept` is whitened."""
    flakes = zoomed(torch.empty_like(x[:, :1]).normal_(mean, std), zoom)
    flakes = streak(torch.threshold(flakes, threshold, 0).clamp_(max=1), radius, sigma, (-135, -45))
    whitened = torch.maximum(x, grey(x) * 1.5 + 0.5)
    return whitened.lerp_(x, kept).add_(flakes + flakes.flip(2, 3))


def frost(x: Tensor, kept: float, added: float, scale: float) -> Tensor:
    """Adds a random crop of a random texture, which is shrunk by `scale`."""
    height, width = x.shape[2:]
    textures = frost_textures(scale, height, width, x.device)
    if x.shape[1] == 1:
        textures = grey(textures)
    crops = textures.unfold(2, height, 1).unfold(3, width, 1).movedim(1, 3)
    chosen = tuple(torch.randint(count, (len(x),), device=x.device) for count in crops.shape[:3])
    return crops[chosen].mul_(added).add_(x, alpha=kept)


def fog(x: Tensor, density: float, decay: float) -> Tensor:
    height, width = x.shape[2:]
    cloud = plasma(x, (max(height, width, 2) - 1).bit_length(), decay)[..., :height, :width]
    brightest = x.amax((1, 2, 3), keepdim=True)
    return torch.add(x, cloud, alpha=density).mul_(brightest / (brightest + density))


def plasma(x: Tensor, doublings: int, decay: float) -> Tensor:
    """A periodic diamond-square fractal from 0 to 1 for each image. Each doubling has 1/decay² of the last's noise."""

    def displaced(four_neighbours: Tensor, amplitude: float) -> Tensor:
        return torch.empty_like(four_neighbours).uniform_(-amplitude, amplitude).add_(four_neighbours, alpha=0.25)

    grid = x.new_zeros(len(x), 1, 1, 1)
    for level in range(doublings):
        amplitude = decay ** (-2 * level)
        beside, below = grid + grid.roll(-1, 3), grid + grid.roll(-1, 2)
        centres = displaced(beside + beside.roll(-1, 2), amplitude)
        finer = grid.new_empty(len(x), 1, 2 ** (level + 1), 2 ** (level + 1))
        finer[..., ::2, ::2], finer[..., 1::2, 1::2] = grid, centres
        finer[..., ::2, 1::2] = displaced(beside + centres + centres.roll(1, 2), amplitude)
        finer[..., 1::2, ::2] = displaced(below + centres + centres.roll(1, 3), amplitude)
        grid = finer
    grid -= grid.amin((2, 3), keepdim=True)
    return grid.div_(grid.amax((2, 3), keepdim=True))


def brightness(x: Tensor, added: float) -> Tensor:
    """Adds to the value of HSV. With hue and saturation fixed, that scales the channels alike."""
    x = x + 1e-12  # so that black becomes grey
    value = x.amax(1, keepdim=True)
    return x.mul_((value + added).clamp_(max=1).div_(value))
