"""A quicker input gradient for a strided first convolution, which on a CPU can cost five times its forward pass."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

SMALLEST_SIDE = 64
"""Of the image. On smaller ones, rearranging the pixels costs what it saves."""


def rewrite_first_layer(model: nn.Module) -> None:
    """In place. The scores stay as they are, and the gradient too but for rounding."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and _has_slow_gradient(layer):
            layer.__class__ = FirstLayer


def _has_slow_gradient(layer: nn.Conv2d) -> bool:
    square = all(len(set(pair)) == 1 for pair in (layer.kernel_size, layer.stride, layer.padding))
    plain = square and layer.groups == 1 and layer.dilation == (1, 1) and layer.padding_mode == "zeros"
    return plain and layer.in_channels <= 4 and layer.stride[0] > 1 and layer.kernel_size[0] > 3


class FirstLayer(nn.Conv2d):
    """Each block of stride×stride pixels is taken as channels, which leaves a convolution of stride 1 to transpose."""

    def forward(self, x: Tensor) -> Tensor:
        if not x.requires_grad or min(x.shape[2:]) < SMALLEST_SIDE:
            return super().forward(x)
        return _BlockwiseGradient.apply(x, self)


class _BlockwiseGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, layer: nn.Conv2d) -> Tensor:
        context.layer, context.size = layer, x.shape[2:]
        return nn.Conv2d.forward(layer, x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layer, (height, width) = context.layer, context.size
        stride, margin = layer.stride[0], layer.padding[0]
        spare = -layer.kernel_size[0] % stride
        kernels = functional.pixel_unshuffle(functional.pad(layer.weight, (0, spare, 0, spare)), stride)
        blocks = functional.conv_transpose2d(gradient, kernels.to(gradient.dtype))
        padded = functional.pixel_shuffle(blocks.contiguous(), stride)
        # A negative pad crops. A positive one is for last rows and columns that no window reached.
        ends = (-margin, width + margin - padded.shape[3], -margin, height + margin - padded.shape[2])
        return functional.pad(padded, ends), None
