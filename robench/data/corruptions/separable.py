"""Filters that treat height and width in turn, each as a sparse matrix. Their cost is linear in the pixels."""

from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy import sparse
from torch import Tensor
from torch.nn import functional

Border = Literal["edge", "reflect", "symmetric"]
"""How an image goes on beyond its edge, by the names of `numpy.pad`."""


class SparseMatrix(NamedTuple):
    columns: Tensor
    row_starts: Tensor
    weights: Tensor


def gaussian(x: Tensor, sigma: float, truncate: float, border: Border) -> Tensor:
    """As `scipy.ndimage.gaussian_filter` over height and width."""
    reach = int(truncate * sigma + 0.5)
    if reach == 0:
        return x.clone()
    for axis in (3, 2):
        x = _along(x, axis, _gaussian_matrix(x.shape[axis], sigma, reach, border, x.device))
    return x


def box_resized(x: Tensor, axis: int, length: int) -> Tensor:
    """As Pillow's box filter, without its rounding."""
    return _along(x, axis, _box_matrix(x.shape[axis], length, x.device))


def _along(x: Tensor, axis: int, matrix: SparseMatrix) -> Tensor:
    lines = x.movedim(axis, 0)
    # This is a sparse matrix product, which unlike torch.sparse is fast and repeatable on every device.
    product = functional.embedding_bag(
        matrix.columns, lines.flatten(1).contiguous(), matrix.row_starts, mode="sum", per_sample_weights=matrix.weights
    )
    return product.view(-1, *lines.shape[1:]).movedim(0, axis)


@lru_cache(maxsize=32)
def _gaussian_matrix(side: int, sigma: float, reach: int, border: Border, device: torch.device) -> SparseMatrix:
    weights = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2)
    columns = np.lib.stride_tricks.sliding_window_view(np.pad(np.arange(side), reach, border), len(weights))
    places = np.arange(side).repeat(len(weights)), columns.ravel()
    return _on_device(sparse.csr_array((np.tile(weights / weights.sum(), side), places)), device)


@lru_cache(maxsize=32)
def _box_matrix(before: int, after: int, device: torch.device) -> SparseMatrix:
    identity = Image.fromarray(np.eye(before, dtype=np.float32))
    return _on_device(sparse.csr_array(np.array(identity.resize((before, after), Image.Resampling.BOX))), device)


def _on_device(matrix: sparse.csr_array, device: torch.device) -> SparseMatrix:
    parts = matrix.indices.astype(np.int64), matrix.indptr[:-1].astype(np.int64), matrix.data.astype(np.float32)
    return SparseMatrix(*(torch.from_numpy(part).to(device) for part in parts))
