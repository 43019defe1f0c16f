"""The orthonormal 8×8 block DCT of JPEG, with channels in zigzag order and the colours of one frequency adjacent."""

import math
from functools import cache

import torch
from torch import Tensor

from robench.errors import InputError

BLOCK = 8


@cache
def _basis() -> Tensor:
    """One flattened 8×8 pattern per row, lowest frequency first."""
    with torch.inference_mode(False):
        index = torch.arange(BLOCK, dtype=torch.float64)
        waves = torch.cos((2 * index + 1) * index[:, None] * math.pi / (2 * BLOCK)) / 2
        waves[0] /= math.sqrt(2)
        cells = [(row, column) for row in range(BLOCK) for column in range(BLOCK)]
        cells.sort(key=lambda cell: (sum(cell), cell[0] if sum(cell) % 2 else cell[1]))
        return torch.stack([torch.outer(waves[row], waves[column]).flatten() for row, column in cells])


@cache
def _basis_on(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Kept there, since each copy to a GPU makes the host wait."""
    with torch.inference_mode(False):
        return _basis().to(dtype).to(device)


def dct_kernels(channels: int) -> Tensor:
    """The transform as the weights of a stride-8 convolution: (64·channels)×channels×8×8."""
    kernels = torch.einsum("fp,cd->fcdp", _basis().float(), torch.eye(channels))
    return kernels.reshape(BLOCK**2 * channels, channels, BLOCK, BLOCK)


def require_whole_blocks(height: int, width: int) -> None:
    if height % BLOCK or width % BLOCK:
        raise InputError(f"the block DCT needs sides that are multiples of 8, not {height}×{width}: set --image-size")


def block_dct(images: Tensor) -> Tensor:
    """N×C×H×W to N×(64·C)×(H/8)×(W/8)."""
    count, channels, height, width = images.shape
    require_whole_blocks(height, width)
    blocks = images.reshape(count, channels, height // BLOCK, BLOCK, width // BLOCK, BLOCK).transpose(3, 4).flatten(4)
    return (blocks @ _basis_on(images.device, images.dtype).T).permute(0, 4, 1, 2, 3).flatten(1, 2)


def inverse_block_dct(coefficients: Tensor) -> Tensor:
    basis = _basis_on(coefficients.device, coefficients.dtype)
    blocks = coefficients.unflatten(1, (BLOCK**2, -1)).permute(0, 2, 3, 4, 1) @ basis
    return blocks.unflatten(4, (BLOCK, BLOCK)).transpose(3, 4).flatten(4, 5).flatten(2, 3)
