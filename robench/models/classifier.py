"""The one shape of model that the rest of robench sees."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from robench.errors import InputError


class Classifier(nn.Module):
    """Maps pixels in [0, 1] to one score a class, for two classes or more. Resizing and normalisation happen inside."""

    mean: Tensor | None
    std: Tensor | None

    def __init__(
        self,
        network: nn.Module,
        *,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        size: tuple[int, int] | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.size = size
        self.classes = classes
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, None if values is None else torch.tensor(values).float().view(-1, 1, 1), False)

    def prepare(self, pixels: Tensor) -> Tensor:
        """What the network itself is given."""
        if self.size and pixels.shape[-2:] != self.size:
            pixels = resize(pixels, self.size)
        if self.mean is not None:
            pixels = pixels - self.mean
        if self.std is not None:
            pixels = pixels / self.std
        return pixels

    def forward(self, pixels: Tensor) -> Tensor:
        scores = _scores_in(self.network(self.prepare(pixels)))
        if scores.ndim != 2:
            scores = scores.reshape(len(pixels), -1)
        return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores


def resize(pixels: Tensor, size: tuple[int, int]) -> Tensor:
    return functional.interpolate(pixels, size, mode="bilinear", antialias=size[0] < pixels.shape[-2])


def _scores_in(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    if hasattr(output, "logits"):
        return _scores_in(output.logits)
    if isinstance(output, Mapping) and "logits" in output:
        return _scores_in(output["logits"])
    if isinstance(output, tuple | list) and output:
        return _scores_in(output[0])
    raise InputError(f"the model returned {type(output).__name__}, in which robench finds no logits")
