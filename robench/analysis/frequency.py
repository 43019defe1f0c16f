"""Images of any size in the frequencies of JPEG's 8×8 blocks."""

from torch import Tensor
from torch.nn import functional

from robench.models.dct import BLOCK, block_dct, inverse_block_dct

FREQUENCIES = BLOCK**2
MID_GREY = 128 / 255


def coefficients(x: Tensor) -> Tensor:
    """N×64×C×rows×columns, in zigzag order. Edge pixels are repeated to fill the last blocks, as in JPEG."""
    padded = functional.pad(x, (0, -x.shape[3] % BLOCK, 0, -x.shape[2] % BLOCK), mode="replicate")
    return block_dct(padded).unflatten(1, (FREQUENCIES, -1))


def jpeg_coefficients(x: Tensor) -> Tensor:
    """On the scale that JPEG and the SF layer use."""
    return coefficients(255 * x - 128)


def reconstructions(x: Tensor, cutoff: int) -> tuple[Tensor, Tensor]:
    """The images from their lowest `cutoff` frequencies alone, and from the others alone, which lie around mid-grey."""
    kept = coefficients(x)
    kept[:, cutoff:] = 0
    low = inverse_block_dct(kept.flatten(1, 2))[..., : x.shape[2], : x.shape[3]]
    return low.clamp(0, 1).contiguous(), (x - low + MID_GREY).clamp_(0, 1)


def energy(delta: Tensor) -> Tensor:
    """Each image's sum of squares in each frequency."""
    return coefficients(delta).square_().sum((2, 3, 4))
