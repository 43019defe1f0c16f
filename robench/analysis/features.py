"""The spectrum of a set of feature vectors, in float64, from chunks that are read several times."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

VARIANCE_KEPT = 0.9
NUMERICALLY_ZERO = 1e-10
"""Of the largest eigenvalue. Rounding features to float32 leaves about 1e-14 in directions that have no variance."""
MOST_DIRECTIONS = 8192


@dataclass(frozen=True)
class Spectrum:
    chunks: Iterable[Tensor]
    mean: Tensor
    eigenvalues: Tensor
    """Of the covariance, largest first, without those that are numerically zero."""
    eigenvectors: Tensor
    """One per column."""

    @classmethod
    def of(cls, chunks: Iterable[Tensor]) -> "Spectrum":
        count = sum(len(chunk) for chunk in chunks)
        mean = sum((chunk.double().sum(0) for chunk in chunks), torch.zeros(())) / count
        if count < len(mean):
            # All the features together are then smaller than their covariance.
            centred = torch.cat([*_centred(chunks, mean)])
            values, vectors = torch.linalg.eigh(centred @ centred.T / count)
            vectors = torch.nn.functional.normalize(centred.T @ vectors, dim=0, eps=1e-300)
        else:
            covariance = mean.new_zeros(len(mean), len(mean))
            for chunk in _centred(chunks, mean):
                covariance.addmm_(chunk.T, chunk, alpha=1 / count)
            values, vectors = torch.linalg.eigh(covariance)
        kept = values > NUMERICALLY_ZERO * values[-1].abs()
        return cls(chunks, mean, values[kept].flip(0), vectors[:, kept].flip(1))

    @property
    def normalised(self) -> list[float]:
        return (self.eigenvalues / self.eigenvalues[:1]).tolist()

    @property
    def pc_id(self) -> int:
        """How many components hold 90% of the variance."""
        before = self.eigenvalues.cumsum(0) - self.eigenvalues
        return int((before < VARIANCE_KEPT * self.eigenvalues.sum()).sum())

    def alignment(self, directions: Tensor) -> Tensor:
        """The mean absolute cosine between the centred features and each column of `directions`."""
        total, count = directions.new_zeros(directions.shape[1]), 0
        for chunk in _centred(self.chunks, self.mean):
            total += (torch.nn.functional.normalize(chunk, dim=1, eps=1e-300) @ directions).abs_().sum(0)
            count += len(chunk)
        return total / count


def _centred(chunks: Iterable[Tensor], mean: Tensor) -> Iterator[Tensor]:
    return (chunk.double() - mean for chunk in chunks)
