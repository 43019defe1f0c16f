"""The SF layer, and the first layers that mix its fixed DCT kernels with trained ones."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from robench.errors import InputError, unknown_name
from robench.models.dct import BLOCK, dct_kernels, require_whole_blocks

torch.fx.wrap("require_whole_blocks")  # keeps the layers traceable


class SFLayer(nn.Module):
    """Pixels in [0, 1] to the block DCT of 255·x − 128, as JPEG takes it. Nothing in it trains."""

    dct: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.width = BLOCK**2 * channels
        # Not saved: weights stored in 16 bits must not round the transform.
        self.register_buffer("dct", dct_kernels(channels), persistent=False)

    def kernels(self) -> Tensor:
        return self.dct

    def forward(self, pixels: Tensor) -> Tensor:
        require_whole_blocks(pixels.shape[2], pixels.shape[3])
        return functional.conv2d(pixels * 255 - 128, self.kernels(), stride=BLOCK)


class Interpolation(SFLayer):
    """α of the DCT kernels plus 1 − α of trained ones. α = 0 is the C88 layer."""

    def __init__(self, channels: int, alpha: float) -> None:
        super().__init__(channels)
        if not 0 <= alpha <= 1:
            raise InputError(f"alpha must lie between 0 and 1, not {alpha:g}")
        self.alpha = alpha
        self.weight = _trained_kernels(self.width, channels)

    def kernels(self) -> Tensor:
        return self.alpha * self.dct + (1 - self.alpha) * self.weight


class Substitution(SFLayer):
    """The lowest or highest β of the kernels are the DCT's, and the rest train."""

    def __init__(self, channels: int, beta: float, frequencies: str) -> None:
        super().__init__(channels)
        if not 0 <= beta <= 1:
            raise InputError(f"beta must lie between 0 and 1, not {beta:g}")
        if frequencies not in ("lowest", "highest"):
            raise unknown_name("frequencies", frequencies, ["lowest", "highest"])
        self.lowest = frequencies == "lowest"
        self.fixed = round(beta * self.width)
        self.weight = _trained_kernels(self.width - self.fixed, channels)

    def kernels(self) -> Tensor:
        if self.lowest:
            return torch.cat([self.dct[: self.fixed], self.weight])
        return torch.cat([self.weight, self.dct[self.width - self.fixed :]])


def _trained_kernels(count: int, channels: int) -> nn.Parameter:
    """Initialised as those of an `nn.Conv2d` are."""
    bound = (channels * BLOCK**2) ** -0.5
    return nn.Parameter(torch.empty(count, channels, BLOCK, BLOCK).uniform_(-bound, bound))
