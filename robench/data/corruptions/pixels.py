"""Operations on single pixels that several corruptions share."""

import torch
from torch import Tensor

from robench.data.transform import LUMA

_ROUNDING_ERROR = torch.tensor(1e-3, dtype=torch.float32, device="cpu")


def to_8_bits(x: Tensor, out: Tensor) -> Tensor:
    """Clips and rounds down, as the official scripts do. A value that float32 left just below a level keeps it."""
    return torch.add(_ROUNDING_ERROR, x, alpha=255, out=out).clamp_(0, 255).floor_().div_(255)


def grey(x: Tensor) -> Tensor:
    if x.shape[1] == 1:
        return x
    red, green, blue = LUMA.tolist()
    return (x[:, :1] * red).add_(x[:, 1:2], alpha=green).add_(x[:, 2:], alpha=blue)
