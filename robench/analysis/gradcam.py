"""Grad-CAM: where in an image a model finds the evidence for its prediction."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from robench.analysis.layers import LAST_CONVOLUTION, OUTPUT, Layers, as_maps
from robench.attacks.criterion import score_of
from robench.errors import InputError

INPUT_GRADIENT = "input gradient"
"""Replaces Grad-CAM in a model that has no feature maps."""


@dataclass(frozen=True)
class GradCam:
    layers: Layers
    logits: Callable[[Tensor], Tensor]
    """Runs the model that `layers` watches."""
    layer: str

    @classmethod
    def at(cls, layers: Layers, logits: Callable[[Tensor], Tensor], sample: Tensor, layer: str | None) -> "GradCam":
        """By default at the last feature maps that the scores depend on."""
        wanted = [layers.require(layer)] if layer else [*reversed(layers.stages), LAST_CONVOLUTION]
        for cam in (cls(layers, logits, name) for name in wanted if name in layers.spatial):
            if cam._maps_and_gradients(sample, None)[1].any():
                return cam
        if layer:
            raise InputError(f"the layer {layer!r} of {layers.name} has no feature maps that its scores depend on")
        return cls(layers, logits, INPUT_GRADIENT)

    def __call__(self, x: Tensor, classes: Tensor) -> Tensor:
        """N×h×w at the layer's own resolution, each scaled to a largest value of 1, or all 0."""
        maps, gradients = self._maps_and_gradients(x, self.layers.padded(classes))
        if self.layer == INPUT_GRADIENT:
            cam = gradients.abs().sum(1)
        else:
            cam = (gradients.mean((2, 3), keepdim=True) * maps).sum(1).relu()
        return (cam / cam.amax((1, 2), keepdim=True)).nan_to_num(0, 0, 0)[: len(x)]

    def _maps_and_gradients(self, x: Tensor, classes: Tensor | None) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            x = self.layers.padded(x).detach().requires_grad_()
            seen = self.layers.read(x, [self.layer], self.logits) | {INPUT_GRADIENT: x}
            scores, activation = seen[OUTPUT], seen[self.layer]
            total = (scores.amax(1) if classes is None else score_of(scores, classes)).sum()
            gradient = torch.zeros_like(activation)
            if total.requires_grad and activation.requires_grad:
                (gradient,) = torch.autograd.grad(total, activation, materialize_grads=True)
        maps, gradients = (as_maps(tensor.detach().float(), x.shape[2:]) for tensor in (activation, gradient))
        assert maps is not None and gradients is not None
        return maps, gradients
